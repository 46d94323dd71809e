"""Compiles a library's sources together, in a few translation units.

Most of the time that one of our files takes to compile goes to the headers of abseil, protobuf,
gRPC or XLA. Paying for those once per unit makes a cold build several times shorter. The price is
that names in unnamed namespaces must differ across a library's files. `--define=unity=off`
compiles each file alone, which suits editors and proves that each includes what it uses.
"""

def _unit_impl(ctx):
    # From the repository's root, which is not the build's when another workspace imports this one.
    paths = [file.path.removeprefix(ctx.label.workspace_root + "/") for file in ctx.files.srcs]
    lines = ['#include "%s"  // NOLINT\n' % path for path in paths]
    ctx.actions.write(ctx.outputs.out, "".join(lines))

_unit = rule(
    implementation = _unit_impl,
    attrs = {"out": attr.output(), "srcs": attr.label_list(allow_files = True)},
)

def unity_library(name, srcs, units = 1, copts = [], **kwargs):
    """A cc_library whose .cc files are split, in order, among `units` translation units.

    Args:
      name: The library's name.
      srcs: Its sources and private headers.
      units: How many compiles may run in parallel.
      copts: As for cc_library.
      **kwargs: Passed to cc_library.
    """
    sources = [src for src in srcs if src.endswith(".cc")]
    joined = [src for src in srcs if src not in sources]
    for i in range(units):
        joined.append("%s_unit%d.cc" % (name, i))
        _unit(
            name = "%s_unit%d" % (name, i),
            srcs = sources[i * len(sources) // units:(i + 1) * len(sources) // units],
            out = joined[-1],
            testonly = kwargs.get("testonly", False),
        )
    separate = Label("//bazel:separate_sources")
    native.cc_library(
        name = name,
        srcs = select({separate: srcs, "//conditions:default": joined}),
        additional_compiler_inputs = sources,
        # GCC takes an included .cc file for a header, where unnamed namespaces would be a mistake.
        copts = copts + ["-Wno-subobject-linkage"],
        **kwargs
    )
