"""Gives back the freed memory that the allocator keeps, before the job needs it for something else.

The limits are each cgroup's and the machine's own. Near one, the allocator stops keeping memory and is
trimmed whenever the process has grown. It is also trimmed before a fork, after which kept pages would
exist twice.
"""

from __future__ import annotations

import os
import time

from . import pulse
from .allocators import Allocator
from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TIGHT, _RELAXED = 0.6, 0.5  # shares of a cgroup's limit
_MACHINE_RESERVE = 0.25
_RELAX_AFTER_SECONDS = 30.0
_LARGEST_KEPT = 1 / 8  # of the limit
_GROWTH = 0.01  # of the limit, between two trims
_FILL_BYTES_PER_SECOND = 10e9  # decides how soon to look again
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0
# What the kernel cannot simply drop, in cgroup v2 and v1.
_HELD = ("anon", "shmem", "total_rss", "total_shmem")


def _numbers(path: str) -> dict[str, int]:
    with open(path, "rb") as file:
        rows = [line.split() for line in file.read().splitlines()]
    return {row[0].decode().rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _resident() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class _Guard:
    def __init__(self, allocator: Allocator, limits: list[tuple[int, str]]) -> None:
        self.allocator = allocator
        self.limits = [(limit, path) for limit, path in limits if not path or os.access(path, os.R_OK)]
        self.tight_at: float | None = None
        self.resident_after_trim = 0

    def keep(self) -> None:
        smallest = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(size for size, _ in self.limits)])
        self.allocator.keep(int(smallest * _LARGEST_KEPT))

    def room(self) -> tuple[float, float]:
        """The bytes left until memory is tight, and the size of the limit that is nearest."""
        machine = _numbers("/proc/meminfo")
        total = 1024 * machine["MemTotal"]
        rooms = [(1024 * machine.get("MemAvailable", machine["MemFree"]) - _MACHINE_RESERVE * total, total)]
        for limit, path in self.limits:
            used = _numbers(path) if path else {"anon": _resident()}
            rooms.append((_TIGHT * limit - sum(used.get(name, 0) for name in _HELD), limit))
        return min(rooms)

    def check(self) -> float:
        room, limit = self.room()
        now = time.monotonic()
        if room < 0:
            if self.tight_at is None:
                self.allocator.stop_keeping()
                self.resident_after_trim = 0
            self.tight_at = now
            resident = _resident()
            self.resident_after_trim = min(self.resident_after_trim, resident)
            if resident > self.resident_after_trim + _GROWTH * limit:
                self.allocator.trim()
                self.resident_after_trim = _resident()
        elif self.tight_at is not None:
            self.resident_after_trim = 0
            if room > (_TIGHT - _RELAXED) * limit and now - self.tight_at > _RELAX_AFTER_SECONDS:
                self.keep()
                self.tight_at = None
        left = room + _MACHINE_RESERVE * limit
        seconds = min(max(left / _FILL_BYTES_PER_SECOND, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        # One long call that holds the GIL, like a large unpickling, would keep this thread from its turn.
        self.allocator.trim_unless_called_within(4 * seconds)
        return seconds

    def in_child(self) -> None:
        self.allocator.forget_timer()
        pulse.repeat(self.check)


def install(config: dict[str, Any]) -> None:
    guard = _Guard(Allocator(config["allocator"], config["tuned"]), config["limits"])
    guard.keep()
    os.register_at_fork(before=guarded(guard.allocator.trim), after_in_child=guarded(guard.in_child))
    pulse.repeat(guard.check)
