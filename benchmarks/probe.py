"""The Python side of probe.h: both ends of the protocol by which run.py asks for samples."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

Samples = list[float]


def time_per(units: int, work: Callable[[], Any]) -> Samples:
    """One sample: the time of `work`, divided by the units that it does."""
    start = time.perf_counter()
    work()
    return [(time.perf_counter() - start) / units]


def time_each(count: int, work: Callable[[], Any]) -> Samples:
    return [time_per(1, work)[0] for _ in range(count)]


def serve(measurements: Mapping[str, Callable[..., Samples]]) -> None:
    for line in sys.stdin:
        name, *words = line.split()
        arguments = [int(word) if word.isdigit() else word for word in words]
        print(*measurements[name](*arguments), flush=True)


class Process:
    """A probe or a server, which ends with the `with` block."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def read_words(self) -> list[str]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self._process.args!r} ended with status {self._process.wait()}")
        return line.split()

    def ask(self, *request: object) -> Samples:
        print(*request, file=self._process.stdin, flush=True)
        return [float(word) for word in self.read_words()]

    def _status(self, field: str) -> int:
        with open(f"/proc/{self._process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    def peak_bytes(self) -> int:
        """The most memory that it has had resident."""
        return self._status("VmHWM") * 1024

    def cpu_seconds(self) -> float:
        clock = (~self._process.pid << 3) | 2  # As clock_getcpuclockid gives it.
        return time.clock_gettime(clock)
