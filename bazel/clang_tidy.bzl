"""Runs clang-tidy on each translation unit as a cached action of its own.

    ./dev lint //client:client
"""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@conda//:defs.bzl", "PREFIX")

_TRIPLE = "x86_64-conda-linux-gnu"

# The linters' environment lies beside the main one, whose GCC supplies the standard library. The
# arguments are a file for the tool's messages, the tool, and the tool's own.
_COMMAND = """
gcc=({prefix}/lib/gcc/{triple}/*/)
{prefix}/../lint/bin/"$2" "${{@:3}}" -w --target={triple} --sysroot={prefix}/{triple}/sysroot \
  --gcc-install-dir="$gcc" >"$1" 2>&1 || {{ cat "$1"; exit 1; }}
""".format(prefix = "'%s'" % PREFIX, triple = _TRIPLE)

_ATTRIBUTES = {
    "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    # A change to the linters or to the libraries' headers lints everything again.
    "_environments": attr.label_list(
        allow_files = True,
        default = ["//:environment-lint.yml", "@conda//:packages.txt"],
    ),
}

def _compile_flags(ctx, context, copts):
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        user_compile_flags = copts,
        include_directories = context.includes,
        quote_include_directories = context.quote_includes,
        system_include_directories = context.system_includes,
        preprocessor_defines = depset(transitive = [context.defines, context.local_defines]),
    )
    return cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = "c++-compile",
        variables = variables,
    )

def _prelude_impl(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    log = ctx.actions.declare_file(ctx.label.name + ".log")
    flags = _compile_flags(ctx, cc_common.create_compilation_context(), ["-fpch-instantiate-templates"])
    ctx.actions.run_shell(
        command = _COMMAND,
        # Each action has a sandbox of its own, so the result must not refer to files in this one.
        arguments = [log.path, "clang-22", "-xc++-header", ctx.file.src.path, "-o", output.path] +
                    ["-Xclang", "-fmodules-embed-all-files"] + flags,
        inputs = [ctx.file.src] + ctx.files._environments,
        outputs = [output, log],
        mnemonic = "ClangPrelude",
    )
    return [DefaultInfo(files = depset([output]))]

clang_tidy_prelude = rule(
    doc = "Precompiles a header for clang-tidy.",
    implementation = _prelude_impl,
    attrs = _ATTRIBUTES | {"src": attr.label(allow_single_file = True)},
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)

def _clang_tidy_impl(target, ctx):
    if ctx.rule.kind not in ("cc_binary", "cc_library", "cc_test"):
        return []
    private = [dep[CcInfo] for dep in getattr(ctx.rule.attr, "implementation_deps", [])]
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [info.compilation_context for info in [target[CcInfo]] + private],
    )
    copts = ctx.rule.attr.copts
    flags = _compile_flags(ctx, context, copts + ["-D" + name for name in ctx.rule.attr.local_defines])

    # XLA's include folders may hold other versions of the prelude's headers.
    if "-isystem" not in copts:
        flags = flags + ["-include-pch", ctx.file._prelude.path, "-Xclang", "-fno-validate-pch"]
    settings = [ctx.file._checks, ctx.file._prelude] + ctx.files._environments
    tool = ["clang-tidy", "--quiet", "--config-file=" + ctx.file._checks.path]

    # The only generated sources of ours are those of a unity_library, which include its files.
    included = ctx.rule.files.additional_compiler_inputs if ctx.rule.kind == "cc_library" else []
    stamps = []
    for source in ctx.rule.files.srcs:
        if source.extension != "cc" or not (source.is_source or included):
            continue
        stamp = ctx.actions.declare_file("_clang_tidy/%s/%s.log" % (ctx.label.name, source.short_path))
        ctx.actions.run_shell(
            command = _COMMAND,
            arguments = [stamp.path] + tool + [source.path, "--"] + flags,
            inputs = depset([source] + included + settings, transitive = [context.headers]),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting %s" % source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = _ATTRIBUTES | {
        "_checks": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_prelude": attr.label(default = "//bazel:clang_tidy_prelude", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
