"""C++ protobuf and gRPC code generation with the environment's protoc."""

def _protoc_impl(ctx):
    # Files name each other from their package's folder, as in "yonder/v1/tensor.proto".
    def root(label):
        return "/".join([part for part in (label.workspace_root, label.package) if part])

    out = ctx.bin_dir.path + "/" + root(ctx.label)
    roots = depset([root(ctx.label)] + [root(file.owner) for file in ctx.files.imports])
    arguments = ["-I" + path for path in roots.to_list()]
    if ctx.attr.grpc:
        arguments += ["--grpc_out=" + out, "--plugin=protoc-gen-grpc=" + ctx.file._plugin.path]
    else:
        arguments.append("--cpp_out=" + out)
    ctx.actions.run(
        executable = ctx.file._protoc,
        arguments = arguments + [file.path for file in ctx.files.srcs],
        inputs = ctx.files.srcs + ctx.files.imports + [ctx.file._plugin],
        outputs = ctx.outputs.outs,
        mnemonic = "Protoc",
    )

_protoc = rule(
    implementation = _protoc_impl,
    attrs = {
        "grpc": attr.bool(),
        "imports": attr.label_list(allow_files = True),
        "outs": attr.output_list(),
        "srcs": attr.label_list(allow_files = True),
        "_plugin": attr.label(default = "@conda//:bin/grpc_cpp_plugin", allow_single_file = True),
        "_protoc": attr.label(default = "@conda//:bin/protoc", allow_single_file = True),
    },
)

def cc_protoc_library(name, srcs, imports = [], deps = [], grpc = False, **kwargs):
    """Compiles .proto files into a cc_library of their messages or their services.

    The two are separate so that code which needs only messages never parses gRPC's headers.

    Args:
      name: The library's name.
      srcs: The .proto files.
      imports: The .proto files that they import.
      deps: The libraries of those files; for services, also that of their own messages.
      grpc: Whether to generate services instead of messages.
      **kwargs: Passed to cc_library.
    """
    stems = [src.removesuffix(".proto") + (".grpc.pb" if grpc else ".pb") for src in srcs]
    sources = [stem + ".cc" for stem in stems]
    headers = [stem + ".h" for stem in stems]
    _protoc(name = name + "_gen", srcs = srcs, imports = imports, grpc = grpc, outs = sources + headers)
    native.cc_library(
        name = name,
        srcs = sources,
        hdrs = headers,
        copts = ["-w"],
        # Generated files name each other as their sources do.
        includes = ["."] if "/" in srcs[0] else [],
        deps = deps + ["@conda//:grpc++" if grpc else "@conda//:protobuf"],
        **kwargs
    )
