"""The counter file that one process of a watched job writes and the watcher reads.

It is a fixed array of doubles, mapped into memory: a count costs no system call, and outlives a SIGKILL.
"""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Mapping

VERSION = 2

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
    "split_passes",
    "whole_calls",
    "split_seconds",
    "shard_idle_seconds",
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
    "shards",
)
SLOT = {name: index for index, name in enumerate(GAUGES + SUMS)}

# The latest steps as pairs (seconds, seconds of them spent waiting); step n is at n % RING_STEPS.
RING_START = len(SLOT)
RING_STEPS = 128
# Each shard's recent time for a pass, under --split.
SHARDS_START = RING_START + 2 * RING_STEPS
MAX_SHARDS = 64
NUMBER_BYTES = 8 * (SHARDS_START + MAX_SHARDS)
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


class Counters:
    def __init__(self, folder: str) -> None:
        self._bytes = memoryview(_map(folder))
        self.numbers = self._bytes[:NUMBER_BYTES].cast("d")
        self.set("pid", os.getpid())
        rank = local_rank(os.environ)
        self.set("rank", -1 if rank is None else rank)
        self.set("worker_id", -1)
        self.set("version", VERSION)

    def set(self, name: str, value: float) -> None:
        self.numbers[SLOT[name]] = value

    def add(self, name: str, amount: float = 1) -> None:
        self.numbers[SLOT[name]] += amount

    def set_text(self, text: str) -> None:
        encoded = os.fsencode(text)[-TEXT_BYTES:]
        self._bytes[NUMBER_BYTES:] = encoded.ljust(TEXT_BYTES, b"\0")


def _map(folder: str) -> mmap.mmap | bytearray:
    """Without the folder (another node, a watcher that is gone) the counts go nowhere."""
    try:
        with open(os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns()}"), "x+b") as file:
            # Written out, not truncated to size: on a full disk a sparse page would raise SIGBUS later.
            file.write(bytes(FILE_BYTES))
            file.flush()
            return mmap.mmap(file.fileno(), FILE_BYTES)
    except (OSError, ValueError):
        return bytearray(FILE_BYTES)
