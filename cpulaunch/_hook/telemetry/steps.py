"""Times the training loop. A step is one batch of a DataLoader, or else one optimizer step."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

from . import layout
from .sheet import Sheet

_STEPS, _STEP_SECONDS, _WAIT_SECONDS = (layout.SLOT[n] for n in ("steps", "step_seconds", "wait_seconds"))
# More optimizer steps than this on one batch mean that no DataLoader feeds the loop.
_OPTIMIZERS_PER_BATCH = 8
_SLOW_SECONDS = 0.002
_GAUGE_SECONDS = 0.25


class StepClock:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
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

    def epoch_started(self, seconds: float) -> None:
        self._epoch_start_seconds = seconds

    def batch_arrived(self, iterator: Any, waited: float) -> None:
        # A thread that loads ahead waits so that the model need not.
        if self._training_thread not in (None, threading.get_ident()):
            return
        self._optimizer_steps_since_batch = 0
        workers = iterator._num_workers
        self._describe_loader(iterator, workers)
        if iterator._num_yielded == 1:
            self._record_epoch_start(waited + self._epoch_start_seconds, workers)
            return
        seconds = self._record(waited)
        self._since_slow += 1
        if waited > _SLOW_SECONDS and waited > seconds / 2:
            self._sheet.add("slow_batches")
            self._sheet.add("slow_in_rhythm", self._since_slow == workers)
            self._since_slow = 0
            if waited >= layout.STALL_SECONDS:
                self._sheet.add("stalls")
                self._sheet.add("stall_seconds", waited)

    def _record_epoch_start(self, waited: float, workers: int) -> None:
        self._epoch_start_seconds = 0.0
        self._since_slow = 0
        seconds = self._record(waited)
        if seconds and workers:
            self._sheet.add("epochs")
            self._sheet.add("epoch_wait_seconds", min(waited, seconds))

    def _describe_loader(self, iterator: Any, workers: int) -> None:
        """Publish the settings of the loader that gave most batches: training's, not validation's."""
        counts = self._batches_by_workers
        counts[workers] = counts.get(workers, 0) + 1
        if counts[workers] > counts.get(self._main_workers, 0):
            self._main_workers = workers
            self._sheet.set("workers", workers)
            self._sheet.set("prefetch", getattr(iterator, "_prefetch_factor", 0) or 0)
            self._sheet.set("iterable", iterator._dataset_kind == 1)
            self._sheet.set("persistent", bool(iterator._persistent_workers))

    def _record(self, waited: float) -> float:
        """Close a step and return its length. The first one only starts the clock."""
        now = time.perf_counter()
        last, self._last_step = self._last_step, now
        if now >= self._next_gauges:
            self._next_gauges = now + _GAUGE_SECONDS
            self._publish_gauges()
        if not last:
            return 0.0
        seconds = now - last
        waited = min(waited, seconds)
        numbers = self._sheet.numbers
        place = layout.RING_START + 2 * (int(numbers[_STEPS]) % layout.RING_STEPS)
        numbers[place] = seconds
        numbers[place + 1] = waited
        numbers[_STEP_SECONDS] += seconds
        numbers[_WAIT_SECONDS] += waited
        numbers[_STEPS] += 1
        return seconds

    def _publish_gauges(self) -> None:
        torch = sys.modules["torch"]
        self._sheet.set("threads", torch.get_num_threads())
        self._sheet.set("distributed", torch.distributed.is_available() and torch.distributed.is_initialized())
