"""Types the commands of docs/grpcurl.md into a shell, and checks the answers that it shows."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess

from conftest import ROOT, TIMEOUT

PAGE = (ROOT / "docs/grpcurl.md").read_text()
PAGE_ADDRESS = "127.0.0.1:7070"


def as_shown(actual, shown):
    """`actual`, with whatever `shown` elides replaced by its "..."."""
    if shown == "...":
        return shown
    if isinstance(shown, dict) and isinstance(actual, dict):
        if "..." in shown:
            actual = {key: value for key, value in actual.items() if key in shown} | {"...": "..."}
        return {key: as_shown(value, shown.get(key)) for key, value in actual.items()}
    if isinstance(shown, list) and isinstance(actual, list) and len(shown) == len(actual):
        return list(map(as_shown, actual, shown))
    return actual


def answers(output):
    """Yields the JSON documents that come out of a pipe, until it closes."""
    text = ""
    while True:
        try:
            answer, end = json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError:
            assert select.select([output], [], [], TIMEOUT)[0], f"no answer, after {text!r}"
            if not (more := os.read(output.fileno(), 1 << 16)):
                assert not text
                return
            text = (text + more.decode()).lstrip()
        else:
            text = text[end:].lstrip()
            yield answer


def test_the_page_works_as_written(start_daemon):
    flags = re.search(rf"yonderd --listen {PAGE_ADDRESS} (.*)", PAGE)[1].split()
    daemon = start_daemon(*flags)
    blocks = re.findall(r"^```(sh|json)\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)
    assert len(blocks) * 2 == PAGE.count("```") > 0

    pipe = subprocess.PIPE
    with subprocess.Popen(["bash", "-e"], stdin=pipe, stdout=pipe, process_group=0) as shell:
        try:
            output = answers(shell.stdout)
            for language, text in blocks:
                if language == "sh":
                    shell.stdin.write(text.replace(PAGE_ADDRESS, daemon.address).encode())
                    shell.stdin.flush()
                else:
                    shown = json.loads(text)
                    assert as_shown(next(output), shown) == shown
            shell.stdin.close()
            assert list(output) == []
            assert shell.wait(TIMEOUT) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def test_reflection_describes_the_service_on_a_unix_socket(start_daemon):
    daemon = start_daemon("--listen", "unix:{folder}/socket")
    command = ["grpcurl", "-plaintext", f"unix://{daemon.folder}/socket", "describe"]
    described = subprocess.check_output(command, text=True, timeout=TIMEOUT)
    assert "rpc HostRecv ( stream" in described
    assert "grpc.health.v1.Health" in described
