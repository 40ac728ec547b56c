"""How much memory is free right now."""

from __future__ import annotations

from collections.abc import Sequence

import psutil

from cpulaunch.model import MemoryLimit
from cpulaunch.probe.root import Root

_HELD = ("anon", "shmem", "total_rss", "total_shmem")  # what the kernel cannot simply drop, in cgroup v2 and v1


def free_memory(limits: Sequence[MemoryLimit], reserve: float, own: int = 0) -> float:
    """Bytes, less the share `reserve` of the machine or limit. `own` counts against a limit without a cgroup."""
    machine = psutil.virtual_memory()
    rooms = [machine.available - reserve * machine.total]
    for limit, path in limits:
        words = (Root().text(path) or "").split()
        held = sum(int(count) for name, count in zip(words[::2], words[1::2]) if name in _HELD)
        rooms.append((1 - reserve) * limit - (held or own))
    return float(min(rooms))
