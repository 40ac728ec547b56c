"""Splits the making of a batch into CPU time and time blocked on I/O.

Time spent queueing for a CPU is neither, so other programs' load changes neither figure.
"""

from __future__ import annotations

import sys
import time

from . import layout
from .sheet import Sheet

# Reading the queueing time takes system calls, so quick fetches are only sampled.
_QUICK_SECONDS = 0.002
_QUICK_STRIDE = 16


def _queued_seconds() -> float:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


class FetchClock:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        worker = sys.modules["torch.utils.data._utils.worker"].get_worker_info()
        if worker is not None:
            sheet.set("worker_id", worker.id)
        # A worker's helper threads work for the fetch; the trainer's other threads do not.
        self._cpu_clock = time.thread_time if worker is None else time.process_time
        self._quick_run = 0
        self._started = 0.0
        self._cpu = 0.0
        self._queued: float | None = None

    def start(self) -> None:
        sampled = self._quick_run < _QUICK_STRIDE or self._quick_run % _QUICK_STRIDE == 0
        self._queued = _queued_seconds() if sampled else None
        self._cpu = self._cpu_clock()
        self._sheet.set("fetching", 1)
        self._started = time.perf_counter()

    def stop(self) -> None:
        seconds = time.perf_counter() - self._started
        cpu = self._cpu_clock() - self._cpu
        if self._queued is not None:
            blocked = max(0.0, seconds - cpu - (_queued_seconds() - self._queued))
        else:
            # No queue for a CPU is as long as a stall.
            blocked = seconds - cpu if seconds - cpu >= layout.STALL_SECONDS else 0.0
        self._quick_run = self._quick_run + 1 if seconds < _QUICK_SECONDS else 0
        sheet = self._sheet
        sheet.set("fetching", 0)
        sheet.add("fetch_cpu_seconds", cpu)
        sheet.add("fetch_blocked_seconds", blocked)
        sheet.add("long_fetches", blocked >= layout.STALL_SECONDS)
        sheet.add("fetches")
