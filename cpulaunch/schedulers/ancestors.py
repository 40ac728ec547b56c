"""The MPI launcher above this process. It knows things that it puts in no variable."""

from __future__ import annotations

import os

_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prte", "hydra_")
_MAX_DEPTH = 16


def mpi_launchers() -> dict[int, list[str]]:
    """Their command lines by pid, nearest first."""
    found, pid = {}, os.getppid()
    for _ in range(_MAX_DEPTH):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as cmdline, open(f"/proc/{pid}/stat", "rb") as stat:
                words = os.fsdecode(cmdline.read()).split("\0")
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            break
        if os.path.basename(words[0]).startswith(_LAUNCHERS):
            found[pid] = words
        pid = parent
    return found
