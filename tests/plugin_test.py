"""`yonderd --pjrt-plugin`: one daemon serves another's devices, through Yonder's own plugin and
through a mock that wraps it and behaves as XLA's GPU client does."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import cli_run_test
import numpy as np
import pytest
import tensorflow_test
from cli_support import ADD, RUNNING_TOTAL, background, eventually, write
from conftest import BUILT, TIMEOUT, YONDERD, Daemon
from jax_support import run_script
from limits_test import SENDS_FOR_EVER
from operations_protocol import Peer
from protocol_test import RECEIVES_ONE

pytestmark = pytest.mark.usefixtures("in_tmp_path")

OWN = BUILT / "client/pjrt/libyonder_pjrt.so"
MOCK = BUILT / "device/xla/plugin/libmock_plugin.so"
MOCK_ENV = {"MOCK_PLUGIN_BASE": str(OWN)}


@pytest.fixture(scope="module")
def upstream():
    with Daemon("--devices", 2) as started:
        yield started


def relay(upstream, plugin, *flags):
    option = f"server={upstream.address}"
    return Daemon("--pjrt-plugin", plugin, "--pjrt-option", option, *flags, env=MOCK_ENV)


@pytest.fixture(scope="module", params=[OWN, MOCK], ids=["own", "mock"])
def daemon(request, upstream):
    with relay(upstream, request.param) as started:
        yield started
        assert started.stop() == 0, started.log()


# The tests that hold for any backend, again with the daemon above.
for _name in [
    "test_run_prints_and_writes_its_results",
    "test_files_of_ml_dtypes_are_read_as_the_parameters_type",
    "test_a_mismatch_names_the_argument_its_file_and_both_shapes",
    "test_run_specialises_by_its_inputs",
    "test_each_value_of_a_constant_is_compiled_once",
    "test_async_mode_says_that_the_evaluator_ran",
    "test_feeds_arrive_in_order_by_id_or_name_and_sends_are_written",
    "test_wrong_feeds_are_explained",
    "test_op_takes_attributes_and_gives_several_results",
]:
    globals()[_name] = getattr(cli_run_test, _name)
yonder, exported = tensorflow_test.yonder, tensorflow_test.exported
TestFunctions = tensorflow_test.TestFunctions
TestOutsideCompilation = tensorflow_test.TestOutsideCompilation

# Receives two values of different sizes on one channel, and sends them back the other way round.
SWAP = """\
HloModule swap
ENTRY main {
  token0 = token[] after-all()
  recv = ((u8[3], f32[2,0]), u32[], token[]) recv(token0), channel_id=7, is_host_transfer=true
  got = ((u8[3], f32[2,0]), token[]) recv-done(recv), channel_id=7, is_host_transfer=true
  pair = (u8[3], f32[2,0]) get-tuple-element(got), index=0
  token1 = token[] get-tuple-element(got), index=1
  first = u8[3] get-tuple-element(pair), index=0
  second = f32[2,0] get-tuple-element(pair), index=1
  swapped = (f32[2,0], u8[3]) tuple(second, first)
  send = ((f32[2,0], u8[3]), u32[], token[]) send(swapped, token1),
    channel_id=8, is_host_transfer=true
  ROOT sent = token[] send-done(send), channel_id=8, is_host_transfer=true
}
"""


def test_each_operand_of_a_transfer_is_a_value_of_its_own(daemon):
    values = [np.array([1, 2, 3], np.uint8), np.zeros((2, 0), np.float32)]
    feeds = [f"--feed=7={write(f'{i}.npy', value)}" for i, value in enumerate(values)]
    daemon.yonder("run", write("p", SWAP), *feeds, "--out", ".")
    for i, value in enumerate(reversed(values)):
        np.testing.assert_array_equal(np.load(f"channel8.{i}.npy"), value, strict=True)


def test_a_program_with_channels_runs_on_any_device(daemon):
    words = [write("p", RUNNING_TOTAL), write("n.npy", np.int32(1)), "--feed", "term=n.npy"]
    assert "result 1: s32[] 1" in daemon.yonder("run", *words, "--device", 1).stdout


def test_a_failed_recv_fails_the_launch_and_frees_the_device(daemon):
    # It would take two billion values, and sends nothing whose error the mock heeds.
    words = [write("p", RUNNING_TOTAL), write("n.npy", np.int32(2**31 - 1))]
    failed = daemon.yonder("run", *words, "--feed", "term=n.npy", status=1)
    assert "--feed" in failed.stderr
    matrix = write("a.npy", np.ones((2, 3), np.float32))
    daemon.yonder("run", write("p", ADD), matrix, matrix)


@contextlib.contextmanager
def parked_launch(daemon):
    """Holds device 0 in a recv, whose handler waits for a pipe that nothing writes to."""
    os.mkfifo("pipe")
    words = [write("parked", RUNNING_TOTAL), write("n.npy", np.int32(1)), "--feed", "term=pipe"]
    with background(daemon, "run", *words) as process:
        eventually(lambda: "term" in daemon.yonder("top", "--once").stdout)
        yield process


def test_a_parked_recv_stalls_its_device_alone_and_waiting_launches_can_be_cancelled(upstream):
    matrix = write("a.npy", np.ones((2, 3), np.float32))
    add = ["run", write("p", ADD), matrix, matrix]
    with relay(upstream, OWN, "--lease", 1) as daemon:
        with parked_launch(daemon):
            daemon.yonder(*add, "--device", 1)
            assert "DEADLINE_EXCEEDED" in daemon.yonder(*add, "--timeout", 0.3, status=1).stderr
        daemon.yonder(*add)


def test_an_update_in_place_that_never_got_its_device_leaves_the_variable(upstream):
    matrix = write("w.npy", np.ones((2, 3), np.float32))
    update = ["run", write("p", ADD), "var:w", matrix, "--update", "0=w", "--in-place"]
    with relay(upstream, OWN) as daemon:
        daemon.yonder("vars", "load", matrix)
        with parked_launch(daemon), background(daemon, *update) as waiting:
            eventually(lambda: "waiting for its device" in daemon.yonder("top", "--once").stdout)
            waiting.terminate()
            waiting.wait(TIMEOUT)
            eventually(lambda: "its device" not in daemon.yonder("top", "--once").stdout)
        daemon.yonder("vars", "save", "saved")
    np.testing.assert_array_equal(np.load("saved/w.npy"), np.load(matrix))


@pytest.mark.parametrize(
    ("program", "cause"),
    [(RECEIVES_ONE, "sent nothing on"), (SENDS_FOR_EVER, "took nothing from")],
    ids=["recv", "send"],
)
def test_an_absent_host_holds_a_device_only_until_the_deadline(upstream, program, cause):
    with relay(upstream, OWN, "--host-timeout", 0.2) as daemon, Peer(daemon) as peer:
        session = peer.open()
        peer.call("Compile", session=session, handle=1, program={"text": program})
        launch = {"launch": {"program": 1, "results": [0]}}
        reply = peer.call("Submit", session=session, commands=[launch])
        assert cause in reply.completions[0].error.message
        matrix = write("a.npy", np.ones((2, 3), np.float32))
        daemon.yonder("run", write("p", ADD), matrix, matrix)


def test_sharded_programs_and_donation_work_from_jax(daemon):
    source = """
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        mesh = Mesh(jax.devices()[::-1], "d")
        x = jax.device_put(np.arange(8.0), NamedSharding(mesh, P("d")))
        specs = {"mesh": mesh, "in_specs": P("d"), "out_specs": P()}
        total = jax.shard_map(lambda x: jax.lax.psum(x, "d"), **specs)
        print(jax.jit(total)(x), jax.jit(lambda x: x @ x)(x))
        print(jax.jit(lambda x: x + 1, donate_argnums=0)(jax.device_put(x[:2], jax.devices()[1])))
    """
    assert run_script(source, daemon).stdout == "[ 4.  6.  8. 10.] 140.0\n[1. 2.]\n"


def test_capabilities_say_what_the_plugin_cannot_do(daemon):
    shown = daemon.yonder("devices").stdout
    own = "mock" not in shown
    assert dict(
        re.findall(r"(\w+) +(\w+)", shown.split("capabilities:")[1].split("limits:")[0])
    ) == {
        "concurrent_streams": "false",
        "ordered_channels": str(own).lower(),
        "failing_transfers": str(own).lower(),
        "cancellable_loops": "false",
        "stored_executables": str(not own).lower(),
        "recv_timeout": "30s",
    }


def test_a_restarted_daemon_loads_what_the_plugin_stored(upstream, tmp_path):
    matrix = write("a.npy", np.ones((2, 3), np.float32))
    compiles = []
    for _ in range(2):
        with relay(upstream, MOCK, "--cache-dir", tmp_path / "cache") as daemon:
            at_start = daemon.log().count("mock plugin: compiling")
            assert "{2, 2, 2}" in daemon.yonder("run", write("p", ADD), matrix, matrix).stdout
            compiles.append(daemon.log().count("mock plugin: compiling") - at_start)
    assert compiles == [1, 0]


@pytest.mark.parametrize(
    ("plugin", "fault", "cause"),
    [
        ("missing.so", "", "No such file or directory"),
        (__file__, "", "invalid ELF header"),
        (Path(sys.prefix) / "lib/libz.so.1", "", "does not export GetPjrtApi"),
        (MOCK, "version", "version 1.67 of the PJRT C API"),
        (MOCK, "devices", "has no device"),
    ],
    ids=["file", "format", "symbol", "version", "devices"],
)
def test_an_unusable_plugin_gets_a_one_line_error(upstream, plugin, fault, cause):
    flags = ["--listen=127.0.0.1:0", "--no-cache", f"--pjrt-option=server={upstream.address}"]
    done = subprocess.run(
        [YONDERD, *flags, "--pjrt-plugin", plugin],
        env=upstream.env | MOCK_ENV | {"MOCK_PLUGIN_FAULT": fault},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("\n") == 1 and cause in done.stderr, done.stderr
