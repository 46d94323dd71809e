"""Runs examples/python_stubs with stubs generated as docs/install.md says."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TIMEOUT


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    stubs = tmp_path_factory.mktemp("stubs")
    subprocess.run(
        [
            "protoc",
            f"--proto_path={ROOT / 'proto'}",
            f"--python_out={stubs}",
            f"--grpc_out={stubs}",
            f"--plugin=protoc-gen-grpc={shutil.which('grpc_python_plugin')}",
            *ROOT.glob("proto/yonder/v1/*.proto"),
        ],
        check=True,
        timeout=TIMEOUT,
    )
    return lambda *arguments: subprocess.run(
        [sys.executable, ROOT / "examples/python_stubs/running_total.py", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(stubs)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def test_feeds_and_watches_a_loop_then_closes_its_session(example, start_daemon):
    daemon = start_daemon("--listen", "unix:{folder}/socket")
    done = example(daemon.address, 1, 2.5, -4)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["total 1.0", "total 3.5", "total -0.5", "result -0.5"]
    assert daemon.stats()["sessions"] == 0


def test_keeps_order_beyond_the_capacity_of_a_channel(example, daemon):
    done = example(daemon.address, *[1] * 1100)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"total {i + 1}.0" for i in range(1100)] + ["result 1100.0"]


def test_says_when_there_is_no_daemon(example, tmp_path):
    done = example(f"unix:{tmp_path}/none", 1)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("UNAVAILABLE: ")
