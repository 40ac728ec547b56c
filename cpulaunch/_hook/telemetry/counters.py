"""The counter file that one process of a watched job writes and the watcher reads.

It is mapped into memory: a count costs no system call, and outlives a SIGKILL.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Mapping

VERSION = 4
RING_STEPS, MAX_SHARDS, SITE_BYTES = 128, 64, 128
STALL_SECONDS = 1.0  # a wait or a blocked fetch of at least this long is a stall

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
# The fields of the same name in the watcher's LoopView.
GAUGES = (
    *("threads", "script_threads", "distributed", "graph_nodes", "largest_tensor"),
    *("workers", "prefetch", "iterable", "persistent"),
)
_RANK_VARIABLES = ("LOCAL_RANK", "CPULAUNCH_INSTANCE", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


class Counters(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("version", "pid", "rank", "is_worker", "fetching", "shards", *GAUGES)),
        *((name, ctypes.c_double) for name in SUMS),
        ("recent", ctypes.c_double * 2 * RING_STEPS),  # step n's seconds, and those spent waiting, at n % RING_STEPS
        ("shard_seconds", ctypes.c_double * MAX_SHARDS),  # each one's recent time for a pass, under --split
        ("script_site", ctypes.c_char * SITE_BYTES),  # FILE:LINE of the call of torch.set_num_threads
        ("slow_dtype", ctypes.c_char * 16),
        ("fast_families", ctypes.c_char * 512),  # those that have taken a call, with spaces between
    )


def local_rank(environ: Mapping[str, str]) -> int | None:
    """The rank on this node that a process belongs to, if a launcher numbered it."""
    for name in _RANK_VARIABLES:
        value = environ.get(name, "")
        if value.isdecimal() and len(value) < 7:
            return int(value)
    return None


def new_counters(folder: str) -> Counters:
    """Without the folder (another node, a watcher that is gone) the counts go nowhere."""
    rank = local_rank(os.environ)
    counters = Counters(VERSION, os.getpid(), -1 if rank is None else rank)
    try:
        with open(os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns()}"), "x+b", buffering=0) as file:
            file.write(counters)  # not truncated to size: on a full disk a sparse page would raise SIGBUS later
            return Counters.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(counters)))
    except (OSError, ValueError):
        return counters
