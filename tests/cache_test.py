"""The disk cache of real daemons: its flags, sharing it, and what can go wrong with it."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cli_support import identity, write
from conftest import YONDERD, Daemon, run_yonder

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def cache(tmp_path: Path) -> Path:
    return tmp_path / "cache"


def add(daemon: Daemon, term: int) -> None:
    """Runs a program that differs for each term, and checks its result."""
    program = f"""HloModule add
        ENTRY main {{ ROOT sum = s32[] add(s32[] parameter(0), s32[] constant({term})) }}"""
    done = daemon.yonder("run", write("add.hlo", program), write("x.npy", np.int32(100)))
    assert done.stdout == f"result 0: s32[] {100 + term}\n"


def compiles_and_hits(daemon: Daemon) -> tuple[int, int]:
    stats = daemon.stats()
    return stats["compilations"], stats["disk_cache_hits"]


def size_of(folder: Path) -> int:
    return sum(entry.stat().st_size for entry in folder.iterdir())


def test_running_daemons_share_a_folder(start_daemon, cache):
    first, second = start_daemon("--cache-dir", cache), start_daemon("--cache-dir", cache)
    for daemon, term in [(first, 1), (second, 1), (second, 2), (first, 2)]:
        add(daemon, term)
    assert compiles_and_hits(first) == compiles_and_hits(second) == (1, 1)


def test_a_read_only_cache_is_read_and_left_as_it_was(start_daemon, cache):
    add(start_daemon("--cache-dir", cache), 1)
    before = {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()}
    reader = start_daemon("--cache-dir", cache, "--cache-read-only")
    for term in (1, 1, 2):
        add(reader, term)
    assert compiles_and_hits(reader) == (1, 1)
    reader.stop()
    assert {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()} == before


def test_only_daemons_with_the_same_prefix_share_entries(start_daemon, cache):
    for prefix, expected in [("a-", (1, 0)), ("b-", (1, 0)), ("a-", (0, 1))]:
        daemon = start_daemon("--cache-dir", cache, "--cache-prefix", prefix)
        add(daemon, 1)
        assert compiles_and_hits(daemon) == expected
    assert {entry.name[:2] for entry in cache.iterdir()} == {"a-", "b-"}


def test_a_full_cache_drops_what_was_used_least_recently(start_daemon, cache):
    add(start_daemon("--cache-dir", cache), 1)
    limit = size_of(cache) * 7 // 2
    daemon = start_daemon("--cache-dir", cache, "--cache-bytes", limit)
    for term in range(2, 7):
        add(daemon, 1)
        add(daemon, term)
    assert size_of(cache) <= limit

    other = start_daemon("--cache-dir", cache)
    for term, expected in [(1, (0, 1)), (6, (0, 2)), (2, (1, 2))]:
        add(other, term)
        assert compiles_and_hits(other) == expected


def test_the_default_folder_is_private_and_in_xdg_cache_home(cache):
    # Not a Daemon, which always names a folder.
    command = [YONDERD, "--listen", "127.0.0.1:0", "--drain", "0"]
    env = os.environ | {"XDG_CACHE_HOME": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().removeprefix("listening on ").strip()
            program = write("p", identity("s32[]"))
            run_yonder("run", "--server", address, program, write("x.npy", np.int32(1)))
        finally:
            process.kill()
    assert list(cache.glob("yonder/*.yonder"))
    assert (cache / "yonder").stat().st_mode & 0o777 == 0o700


def test_a_damaged_entry_is_compiled_again_and_replaced(start_daemon, cache):
    add(start_daemon("--cache-dir", cache), 1)
    for entry in cache.iterdir():
        damaged = bytearray(entry.read_bytes())
        damaged[-10] ^= 1
        entry.write_bytes(damaged)
    for expected in [(1, 0), (0, 1)]:
        daemon = start_daemon("--cache-dir", cache)
        add(daemon, 1)
        assert compiles_and_hits(daemon) == expected


def test_a_deleted_folder_is_made_again(start_daemon, cache):
    daemon = start_daemon("--cache-dir", cache)
    shutil.rmtree(cache)
    add(daemon, 1)
    assert list(cache.glob("*.yonder"))
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_store_that_fails_costs_only_a_warning(start_daemon, cache):
    daemon = start_daemon("--cache-dir", cache)
    room = len(daemon.log()) + 500  # For the warning, and for no executable.
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (room, room))
    add(daemon, 1)
    assert "cannot write to the disk cache" in daemon.log()
    assert not list(cache.glob("*.yonder-part"))
