"""Decides whether memory allows one more run, from what runs have needed so far."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import psutil

from cpulaunch.model import MemoryLimit
from cpulaunch.probe.memory import free_memory
from cpulaunch.process import tree

_GUESS = 2 << 30  # for each run, until one has ended or has stopped growing
_SETTLED_SECONDS = 10.0
_GROWTH = 1.05
_RESERVE = 0.08  # of the machine or the limit; with half of it used, memory is running out
_RECENT_RUNS = 32  # so that one large run does not hold back all the rest
_SAMPLING_COST = 0.01  # of one core


@dataclass
class Usage:
    pid: int
    now: int = 0
    peak: int = 0
    grew_at: float = field(default_factory=time.monotonic)


class MemoryBudget:
    def __init__(self, limits: Sequence[MemoryLimit], per_run: int | None, peaks: Iterable[int]) -> None:
        self._limits, self._per_run = limits, per_run
        self._sample_at = 0.0
        self.peaks = collections.deque(peaks, _RECENT_RUNS)  # of runs that have ended

    def is_known(self, running: Collection[Usage]) -> bool:
        settled = any(time.monotonic() - usage.grew_at > _SETTLED_SECONDS for usage in running)
        return bool(self._per_run or self.peaks or settled)

    def need(self, running: Collection[Usage]) -> int:
        measured = max([1, *self.peaks, *(usage.peak for usage in running)])
        return self._per_run or (measured if self.is_known(running) else max(measured, _GUESS))

    def room(self, running: Collection[Usage]) -> int:
        """For how many more, once those that run have grown to their full size."""
        need = self.need(running)
        to_come = sum(max(need - usage.now, 0) for usage in running)
        return max(int((self._free(running, _RESERVE) - to_come) // need), 0)

    def is_running_out(self, running: Collection[Usage]) -> bool:
        return self._free(running, _RESERVE / 2) < 0

    def _free(self, running: Collection[Usage], reserve: float) -> float:
        return free_memory(self._limits, reserve, sum(usage.now for usage in running))

    def sample(self, running: Collection[Usage]) -> None:
        began, busy = time.monotonic(), time.thread_time()
        if began < self._sample_at:
            return
        snapshot = tree.Snapshot()
        for usage in running:
            usage.now = _held([usage.pid, *snapshot.descendants(usage.pid)])
            if usage.now > _GROWTH * usage.peak:
                usage.grew_at = began
            usage.peak = max(usage.peak, usage.now)
        self._sample_at = began + min((time.thread_time() - busy) / _SAMPLING_COST, _SETTLED_SECONDS / 2)


def _held(pids: list[int]) -> int:
    """Without libraries, which runs share. Forked workers share pages too, and those take long to count."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            memory = process.memory_full_info() if len(pids) > 1 else process.memory_info()
            private = memory.rss - getattr(memory, "shared", 0)
            total += min(private, getattr(memory, "pss", private))
    return total
