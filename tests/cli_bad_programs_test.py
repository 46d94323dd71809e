"""A bad program gets a short error that names the cause, and the daemon goes on serving."""

import re

import numpy as np
import pytest
from cli_support import ADD, identity, write
from jaxlib.mlir.dialects import stablehlo

pytestmark = pytest.mark.usefixtures("in_tmp_path")

BYTECODE = stablehlo.serialize_portable_artifact_str(ADD, "1.0.0")


def returning(type_, op, name="main"):
    return f"func.func @{name}() -> {type_} {{\n  %value = {op}\n  return %value : {type_}\n}}\n"


def iota(dims):
    return returning(f"tensor<{dims}>", f"stablehlo.iota dim = 1 : tensor<{dims}>")


def calling(callee, name):
    return returning("tensor<i8>", f"func.call @{callee}() : () -> tensor<i8>", name)


INFEED = """\
func.func @main(%start: !stablehlo.token) -> tensor<4xi32> {
  %value, %end = "stablehlo.infeed"(%start)
      : (!stablehlo.token) -> (tensor<4xi32>, !stablehlo.token)
  return %value : tensor<4xi32>
}
"""

BAD_PROGRAMS = {
    "empty": ("", "empty"),
    "blank": (" \n\n", "empty"),
    "not a program": (bytes(range(256)), "StableHLO|HLO"),
    "syntax": (ADD.replace("%a, %b :", "%a, %c :"), r"2:28|line 2, column 28"),
    "hlo syntax": (identity("f32[2"), r"3:\d+|line 3"),
    "truncated text": (ADD[:100], r"2:\d+|line 2"),
    "truncated bytecode": (BYTECODE[: len(BYTECODE) // 2], "bytecode"),
    "no main": (ADD.replace("@main", "@add"), "main"),
    "recursion": (
        calling("ping", "main") + calling("pong", "ping") + calling("ping", "pong"),
        "recurs",
    ),
    "size overflow": (iota("3000000000x3000000000x3000000000xi8"), "overflow"),
    "huge result": (iota("5000000x5000000xi32"), "RESOURCE_EXHAUSTED.*100000000000000"),
    "infeed": (INFEED, "infeed"),
    "custom call": (
        returning("tensor<i8>", "stablehlo.custom_call @cusolver_getrf() : () -> tensor<i8>"),
        "cusolver_getrf",
    ),
}


@pytest.mark.parametrize("kind", BAD_PROGRAMS)
def test_a_bad_program_is_refused_and_the_daemon_goes_on(daemon, kind):
    source, cause = BAD_PROGRAMS[kind]
    error = daemon.yonder("run", write("p", source), status=1).stderr
    assert re.search(cause, error), error
    assert len(error) < 600, error

    ones = write("ones.npy", np.ones((2, 3), "f4"))
    # A new text, so that a worker has to compile it.
    done = daemon.yonder("run", write("p", f"// After {kind}.\n{ADD}"), ones, ones)
    assert done.stdout == "result 0: f32[2,3] {{2, 2, 2}, {2, 2, 2}}\n"


def test_the_whole_bytecode_runs(daemon):
    ones = write("ones.npy", np.ones((2, 3), "f4"))
    assert "{2, 2, 2}" in daemon.yonder("run", write("p", BYTECODE), ones, ones).stdout


def test_a_missing_program_is_named(daemon):
    assert "nowhere.mlir" in daemon.yonder("run", "nowhere.mlir", status=1).stderr


def test_an_error_that_quotes_the_program_cannot_drive_the_terminal(daemon):
    program = returning("tensor<i8>", 'stablehlo.custom_call @"\\1B[2J"() : () -> tensor<i8>')
    error = daemon.yonder("run", write("p", program), status=1).stderr
    assert "[2J" in error and "\x1b" not in error
