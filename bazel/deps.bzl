"""What another workspace calls to build against Yonder. See docs/install.md."""

load(":conda.bzl", "conda_repository")

def yonder_dependencies(name = "conda"):
    """Takes gRPC, protobuf, abseil and the C++ toolchain from the environment at $CONDA_PREFIX.

    The libraries are prebuilt, so the toolchain has to be the one that matches them.

    Args:
      name: The repository that holds them. Yonder's own targets know it as `@conda`, so any other
        name needs a `repo_mapping` on Yonder's repository.
    """
    conda_repository(name = name)
    native.register_toolchains("@%s//:toolchain" % name)
