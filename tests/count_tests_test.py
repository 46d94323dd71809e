"""The last line of `./dev test` hides no kind of failure."""

import json
import subprocess
import sys

import pytest
from conftest import ROOT, TIMEOUT

PASSES = "<testsuite><testcase/><testcase/><testcase><skipped/></testcase></testsuite>"
ONE_FAILS = "<testsuite><testcase/><testcase><failure/></testcase></testsuite>"


@pytest.mark.parametrize(
    ("report", "verdict", "unbuilt", "status", "line"),
    [
        (PASSES, "PASSED", 0, 0, "2 passed, 0 failed"),
        (ONE_FAILS, "FAILED", 0, 3, "1 passed, 1 failed"),
        (PASSES, "FAILED", 0, 3, "2 passed, 1 failed"),  # A leak, found at exit.
        ("<testsu", "FAILED", 0, 3, "0 passed, 1 failed"),  # A crash.
        (PASSES, "PASSED", 2, 1, "2 passed, 2 failed"),
        (PASSES, "PASSED", 0, 37, "2 passed, 1 failed"),  # Bazel's own failure.
        ("<testsuite/>", "PASSED", 0, 0, "0 passed, 1 failed"),
    ],
)
def test_count(tmp_path, report, verdict, unbuilt, status, line):
    (path := tmp_path / "a report").write_text(report)
    outputs = [{"name": "test.xml", "uri": path.as_uri()}]
    events = [{"testResult": {"status": verdict, "testActionOutput": outputs}}]
    events += [{"completed": {"success": True}}] + [{"completed": {}}] * unbuilt
    (tmp_path / "bazel.json").write_text("\n".join(map(json.dumps, events)))
    (tmp_path / "bazel.status").write_text(f"{status}\n")

    command = [sys.executable, ROOT / "scripts/count_tests.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.stdout.splitlines()[-1] == line
    assert (done.returncode == 0) == line.endswith(" 0 failed")
