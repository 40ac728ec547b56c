"""The little that can be known without sysfs: macOS and Windows."""

from __future__ import annotations

import os

from cpulaunch.model import Core, Grant, Machine, NumaNode


def _physical_cores(system: str) -> tuple[int, int]:
    """How many performance and efficiency cores there are."""
    import subprocess

    import psutil

    total = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if system == "darwin":
        try:
            fast = int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], stderr=-3))
            return fast, max(total - fast, 0)
        except (OSError, ValueError, subprocess.CalledProcessError):
            pass
    return total, 0


def read_portable(system: str) -> tuple[Machine, Grant]:
    fast, slow = _physical_cores(system)
    width = max((os.cpu_count() or 1) // (fast + slow), 1)
    cores = tuple(
        Core(tuple(range(index * width, (index + 1) * width)), 0, 0, 0, index >= fast) for index in range(fast + slow)
    )
    cpus = frozenset(range(len(cores) * width))
    return Machine(cores, (NumaNode(0, cpus, True, {}),), system=system), Grant(cpus, cpus, frozenset({0}))
