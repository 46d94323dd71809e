"""Runs unruly clients against one daemon, and checks that it ends as it began.

Each client (client.cc) checks its own results. This script kills them, cuts their connections, and
compares the idle daemon after the run with the idle daemon after a warm-up of the same work.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from conftest import BUILT, TIMEOUT, Daemon
from operations_processes import resident_bytes, workers

CLIENT = BUILT / "tests/soak/soak_client"
LEASE_SECONDS = 10
# Longer than the daemon and gRPC keep idle threads, workers and spare memory.
SETTLE_SECONDS = 35
SECONDS_BETWEEN_KILLS = 2

# How far above its starting level each may end. gRPC sizes its own thread pool, and malloc cannot
# return a page that is partly in use.
TOLERANCES = {
    "sessions": 0,
    "device bytes": 0,
    "resident MiB": 16,
    "threads": 2,
    "file descriptors": 0,
    "worker processes": 0,
}


def measure(daemon: Daemon) -> dict[str, int]:
    process = Path(f"/proc/{daemon.process.pid}")
    levels = {
        "resident MiB": resident_bytes(daemon) >> 20,
        "threads": len(os.listdir(process / "task")),
        "file descriptors": len(os.listdir(process / "fd")),
        "worker processes": len(workers(daemon)),
    }
    stats = daemon.stats()
    return levels | {"sessions": stats["sessions"], "device bytes": stats["bytes_in_use"]}


class Soak:
    def __init__(self, daemon: Daemon, options: argparse.Namespace) -> None:
        self.daemon = daemon
        self.options = options
        self.random = random.Random(options.seed)
        self.counts: Counter[str] = Counter()
        self.failures = 0

    async def forward(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        """Passes bytes on until the end, or until a random one between the 256th and 4 MiB."""
        left = int(2 ** self.random.uniform(8, 22))
        with contextlib.suppress(OSError):
            while left and (data := await source.read(left)):
                sink.write(data)
                await sink.drain()
                left -= len(data)
        self.counts["connection cuts"] += left == 0
        sink.transport.abort()

    async def proxy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_unix_connection(
            self.daemon.address.removeprefix("unix:")
        )
        await asyncio.gather(self.forward(reader, requests), self.forward(replies, writer))

    async def count(self, output: asyncio.StreamReader) -> None:
        async for line in output:
            self.counts[line.decode().strip()] += 1

    async def keep_client(self, address: str, end: float) -> None:
        """Runs a client until `end`, killing and replacing it now and then."""
        while (left := end - time.monotonic()) > 0:
            life = self.random.expovariate(1 / (SECONDS_BETWEEN_KILLS * self.options.clients))
            seed = self.random.getrandbits(32)
            client = await asyncio.create_subprocess_exec(
                CLIENT,
                str(seed),
                str(self.options.pause),
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"YONDER_SERVER": address},
            )
            assert client.stdout
            output = asyncio.create_task(self.count(client.stdout))
            await asyncio.wait([output], timeout=min(life, left))
            if not output.done() and life < left:
                client.kill()
                self.counts["kills"] += 1
                await client.wait()
                continue
            if not output.done():
                client.terminate()
                await asyncio.wait([output], timeout=2 * TIMEOUT)
            if not output.done():
                client.kill()
            # SIGTERM ends one that has only just started before it can handle the signal.
            if (status := await client.wait()) not in (0, -signal.SIGTERM):
                print(f"the client with seed {seed} ended with status {status}", flush=True)
                self.failures += 1
                return

    async def load(self, seconds: float) -> dict[str, int]:
        """Returns the daemon's highest levels."""
        async with await asyncio.start_server(self.proxy, "127.0.0.1", 0) as server:
            # A quarter of the clients go straight to the socket, and so use shared memory.
            addresses = [self.daemon.address] + 3 * [
                "{}:{}".format(*server.sockets[0].getsockname())
            ]
            end = time.monotonic() + seconds
            clients = asyncio.gather(
                *(self.keep_client(addresses[i % 4], end) for i in range(self.options.clients))
            )
            peak: Counter[str] = Counter()
            while not clients.done():
                await asyncio.wait([clients], timeout=15)
                levels = await asyncio.to_thread(measure, self.daemon)
                peak |= Counter(levels)
                print(f"{max(0, end - time.monotonic()):5.0f} s left: {levels}", flush=True)
            await clients
        return peak

    def settle(self) -> dict[str, int]:
        # Killed clients leave their variables, as they should. Deleting those starts threads too.
        time.sleep(LEASE_SECONDS + 1)
        self.daemon.yonder("vars", "delete", "--all")
        time.sleep(self.options.settle)
        names = Path(f"/proc/{self.daemon.process.pid}/task").glob("*/comm")
        print(f"Idle threads: {dict(Counter(name.read_text().strip() for name in names))}")
        return measure(self.daemon)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--warm-up", type=float, default=30, help="seconds")
    parser.add_argument("--settle", type=float, default=SETTLE_SECONDS, help="seconds")
    parser.add_argument("--pause", type=float, default=0.5, help="mean seconds between rounds")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    # The warm-up fills a cache this small, so that growth afterwards is a leak.
    flags = ["--memory-cache-bytes", "2MiB", "--devices", 2, "--lease", LEASE_SECONDS]
    with Daemon("--listen", "unix:{folder}/socket", *flags) as daemon:
        soak = Soak(daemon, options)
        try:
            print("Warming up", flush=True)
            asyncio.run(soak.load(options.warm_up))
            start = soak.settle()
            soak.counts.clear()
            launches = daemon.stats()["launches"]
            print(f"Soaking, from {start}", flush=True)
            peak = asyncio.run(soak.load(options.seconds))
            end = soak.settle()
        finally:
            if daemon.process.poll() is not None:
                print(f"the daemon ended with status {daemon.process.returncode}\n{daemon.log()}")
        soak.counts["launches in all"] = daemon.stats()["launches"] - launches

    for name, count in soak.counts.most_common():
        print(f"{count:9} {name}")
    print(f"\n{'':18}{'start':>10}{'peak':>10}{'end':>10}{'tolerance':>10}")
    for name, tolerance in TOLERANCES.items():
        print(f"{name:18}{start[name]:10}{peak[name]:10}{end[name]:10}{tolerance:10}")
    leaks = [name for name, tolerance in TOLERANCES.items() if end[name] > start[name] + tolerance]
    print(f"\n{soak.failures} clients failed; not given back: {', '.join(leaks) or 'nothing'}")
    return 1 if soak.failures or leaks else 0


if __name__ == "__main__":
    sys.exit(main())
