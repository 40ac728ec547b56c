"""Finds what a run has left behind, also in a session and an environment of its own.

Such processes fall to the supervisor, as do those of the runs that still go on. They are told apart by a resource
limit, which every process inherits, and which no kernel has enforced since Linux 2.4.
"""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Collection

from cpulaunch.process import tree

_RLIMIT_LOCKS = 10
_BASE = 1 << 30


def mark(run: int) -> None:
    """In the run's first process."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (_BASE + run, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def of_run(run: int, group: int, sparing: Collection[int]) -> list[int]:
    snapshot = tree.Snapshot()
    orphans = [pid for pid in snapshot.children(os.getpid(), sparing) if _belongs(pid, run, group)]
    return [member for pid in orphans for member in (pid, *snapshot.descendants(pid))]


def _belongs(pid: int, run: int, group: int) -> bool:
    try:
        return os.getpgid(pid) == group or resource.prlimit(pid, _RLIMIT_LOCKS)[0] == _BASE + run
    except (OSError, AttributeError):  # only Linux has prlimit
        return False
