"""Real cgroups, made below the one that the tests run in."""

import contextlib
import os
from pathlib import Path

import pytest

from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from tests.running import wait_until


@contextlib.contextmanager
def limited(cpus=None, megabytes=None):
    """Yields the words that run a command under one of these limits."""
    parent = Cgroups(Root()).folders("cpu" if cpus else "memory")[:1]
    folder = Path(*parent, f"cpulaunch-test-{os.urandom(4).hex()}")
    if not parent or not os.access(folder.parent, os.W_OK):
        pytest.skip("needs root, to make a cgroup")
    folder.mkdir()
    try:
        if cpus:
            values = {"cpu.cfs_quota_us": int(cpus * 100_000), "cpu.max": f"{int(cpus * 100_000)} 100000"}
        else:
            names = ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.max")
            values = {**dict.fromkeys(names, megabytes << 20), "memory.swap.max": 0}
        if not [(folder / name).write_text(str(value)) for name, value in values.items() if (folder / name).exists()]:
            pytest.skip("needs a cgroup that hands its controllers down")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(folder / "cgroup.procs")]
    finally:
        wait_until(lambda: _removed(folder), "the cgroup to empty")


def _removed(folder):
    for pid in (folder / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), 9)
    with contextlib.suppress(OSError):
        folder.rmdir()
    return not folder.exists()
