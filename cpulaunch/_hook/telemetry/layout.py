"""The counter file that one process of a watched job writes and the watcher reads.

It is a fixed array of doubles, so it never grows and outlives a SIGKILL of its writer.
"""

from __future__ import annotations

from collections.abc import Mapping

VERSION = 1

# Only ever grow. The watcher adds their increases to the fields of the same name in its Tally.
SUMS = (
    "steps",
    "step_seconds",
    "wait_seconds",
    "slow_batches",
    "slow_in_rhythm",
    "stalls",
    "stall_seconds",
    "epochs",
    "epoch_wait_seconds",
    "fetches",
    "fetch_cpu_seconds",
    "fetch_blocked_seconds",
    "long_fetches",
)
GAUGES = (
    "version",
    "pid",
    "rank",
    "threads",
    "script_threads",
    "script_line",
    "distributed",
    "workers",
    "prefetch",
    "iterable",
    "persistent",
    "worker_id",
    "fetching",
)
SLOT = {name: index for index, name in enumerate(GAUGES + SUMS)}

# The latest steps as pairs (seconds, seconds of them spent waiting); step n is at n % RING_STEPS.
RING_START = len(SLOT)
RING_STEPS = 128
NUMBER_BYTES = 8 * (RING_START + 2 * RING_STEPS)
# After the numbers: the name of the file that called torch.set_num_threads.
TEXT_BYTES = 128
FILE_BYTES = NUMBER_BYTES + TEXT_BYTES

# A wait or a blocked fetch of at least this long is a stall.
STALL_SECONDS = 1.0

_RANK_VARIABLES = ("LOCAL_RANK", "CPULAUNCH_INSTANCE", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def local_rank(environ: Mapping[str, str]) -> int | None:
    """The rank on this node that a process belongs to, if a launcher numbered it."""
    for name in _RANK_VARIABLES:
        value = environ.get(name, "")
        if value.isdecimal() and len(value) < 7:
            return int(value)
    return None
