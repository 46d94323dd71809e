workspace(name = "yonder")

load("//bazel:conda.bzl", "conda_repository")

conda_repository(name = "conda")

register_toolchains("@conda//:toolchain")
