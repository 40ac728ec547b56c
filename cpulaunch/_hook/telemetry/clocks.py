"""Times the training loop and the making of its batches, into this process's counters."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from ..core.steps import progress
from ..core.torch_internals import LoaderState
from ..defaults import precision
from .counters import MAX_SHARDS, RING_STEPS, STALL_SECONDS, Counters

# More optimizer steps than this on one batch mean that no DataLoader feeds the loop.
_OPTIMIZERS_PER_BATCH = 8
_SLOW_SECONDS = 0.002
_GAUGE_SECONDS = 0.25
_SHARD_MEMORY = 16  # passes
_OPERATORS = __name__.rsplit(".", 2)[0] + ".fast.operators"


def publish_families(counters: Counters) -> None:
    if operators := sys.modules.get(_OPERATORS):  # importing it would load a part of --fast
        counters.fast_families = " ".join(name for name, calls in list(operators.ran.items()) if calls).encode()


class StepClock:
    """A step is one batch of a DataLoader; without one, an optimizer step; without that, a backward pass."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._last_step = 0.0
        self._next_gauges = 0.0
        self._optimizer_steps_since_batch = _OPTIMIZERS_PER_BATCH
        self._training_thread: int | None = None
        self._batches_by_workers: dict[int, int] = {}
        self._main_workers = -1
        self._since_slow = 0
        self._epoch_start_seconds = 0.0

    def optimizer_stepped(self) -> None:
        self._training_thread = threading.get_ident()
        self._optimizer_steps_since_batch += 1
        if self._optimizer_steps_since_batch > _OPTIMIZERS_PER_BATCH:
            self._record(0.0)

    def backward_began(self) -> None:
        if progress.backwards > _OPTIMIZERS_PER_BATCH:
            self._record(0.0)

    def model_called(self, shard_seconds: Sequence[float]) -> None:
        counters = self._counters
        counters.whole_calls += not shard_seconds
        if shard_seconds:
            counters.split_passes += 1
            counters.split_seconds += max(shard_seconds)
            counters.shard_idle_seconds += max(shard_seconds) - sum(shard_seconds) / len(shard_seconds)
            counters.shards = min(len(shard_seconds), MAX_SHARDS)
            for shard, seconds in enumerate(shard_seconds[:MAX_SHARDS]):
                counters.shard_seconds[shard] += (seconds - counters.shard_seconds[shard]) / _SHARD_MEMORY

    def epoch_started(self, seconds: float) -> None:
        self._epoch_start_seconds = seconds

    def batch_arrived(self, iterator: Any, waited: float) -> None:
        # A thread that loads ahead waits so that the model need not.
        if self._training_thread not in (None, threading.get_ident()):
            return
        self._optimizer_steps_since_batch = 0
        loader = LoaderState(iterator)
        workers = loader.workers
        self._describe_loader(loader)
        if loader.batches_given == 1:
            self._record_epoch_start(waited + self._epoch_start_seconds, workers)
            return
        seconds = self._record(waited)
        self._since_slow += 1
        if waited > _SLOW_SECONDS and waited > seconds / 2:
            self._counters.slow_batches += 1
            self._counters.slow_in_rhythm += self._since_slow == workers
            self._since_slow = 0
            if waited >= STALL_SECONDS:
                self._counters.stalls += 1
                self._counters.stall_seconds += waited

    def _record_epoch_start(self, waited: float, workers: int) -> None:
        self._epoch_start_seconds = 0.0
        self._since_slow = 0
        seconds = self._record(waited)
        if seconds and workers:
            self._counters.epochs += 1
            self._counters.epoch_wait_seconds += min(waited, seconds)

    def _describe_loader(self, loader: LoaderState) -> None:
        """Publish the settings of the loader that gave most batches: training's, not validation's."""
        counts, workers = self._batches_by_workers, loader.workers
        counts[workers] = counts.get(workers, 0) + 1
        if counts[workers] > counts.get(self._main_workers, 0):
            self._main_workers = workers
            self._counters.workers = workers
            self._counters.prefetch = loader.prefetch
            self._counters.iterable = loader.iterable
            self._counters.persistent = loader.persistent

    def _record(self, waited: float) -> float:
        """Close a step and return its length. The first one only starts the clock."""
        now = progress.time
        last, self._last_step = self._last_step, now
        if now >= self._next_gauges:
            self._next_gauges = now + _GAUGE_SECONDS
            self._publish_gauges()
        if not last:
            return 0.0
        seconds = now - last
        waited = min(waited, seconds)
        counters = self._counters
        counters.recent[int(counters.steps) % RING_STEPS] = (seconds, waited)
        counters.step_seconds += seconds
        counters.wait_seconds += waited
        counters.steps += 1
        return seconds

    def _publish_gauges(self) -> None:
        torch = sys.modules["torch"]
        self._counters.threads = torch.get_num_threads()
        self._counters.distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._counters.slow_dtype = precision.slow_dtype.encode()
        publish_families(self._counters)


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
    """Splits a fetch into CPU time and time blocked on I/O. Queueing for a CPU, behind other programs, is neither."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        worker = sys.modules["torch.utils.data"].get_worker_info()
        counters.is_worker = worker is not None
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
        self._counters.fetching = 1
        self._started = time.perf_counter()

    def stop(self) -> None:
        seconds = time.perf_counter() - self._started
        cpu = self._cpu_clock() - self._cpu
        if self._queued is not None:
            blocked = max(0.0, seconds - cpu - (_queued_seconds() - self._queued))
        else:
            # No queue for a CPU is as long as a stall.
            blocked = seconds - cpu if seconds - cpu >= STALL_SECONDS else 0.0
        self._quick_run = self._quick_run + 1 if seconds < _QUICK_SECONDS else 0
        counters = self._counters
        counters.fetching = 0
        counters.fetch_cpu_seconds += cpu
        counters.fetch_blocked_seconds += blocked
        counters.long_fetches += blocked >= STALL_SECONDS
        counters.fetches += 1
        if counters.fetches == 1:  # a worker has no steps
            publish_families(counters)
