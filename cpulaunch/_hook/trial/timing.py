"""Times optimizer steps, or else DataLoader batches, over a window that follows the warm-up.

Config: `measure` (auto, steps or batches), `seconds` (the window), `warmup` (steps), `ranks`.
"""

from __future__ import annotations

import atexit
import os
import resource
import sys
import time
from time import perf_counter
from typing import Any, NamedTuple

from ..events import on_batch, on_step
from . import ending
from .samples import LOSSES_KEPT, Backwards, batch_size

FEWEST_STEPS = 3
WARMUP_SHARE = 0.2
# A pass over the data before training (statistics, a first validation) must not pass for the training.
SECONDS_BEFORE_BATCHES_COUNT = 15.0


class Mark(NamedTuple):
    time: float
    steps: int
    loaded: int  # samples
    passes: int
    waited: float


class Series:
    """The progress of one kind of event through warm-up and window."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.count = 0
        self.first_time = 0.0
        self.due = 0.0  # Nothing needs a look before this time, which keeps the cost of a step small.
        self.early: Mark | None = None  # After the warm-up steps alone, for scripts that end soon.
        self.start: Mark | None = None
        self.source: int | None = None


class Timer:
    def __init__(self, config: dict[str, Any]) -> None:
        self.out = f"{config['folder']}/out"
        self.measure, self.seconds, self.warmup = config["measure"], config["seconds"], config["warmup"]
        self.ranks = max(config["ranks"], int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
        self.backwards = Backwards()
        self.reset()

    def reset(self) -> None:
        self.steps, self.batches = Series("steps"), Series("batches")
        self.loaded, self.waited = 0, 0.0
        self.loader: dict[str, Any] | None = None
        self.convolutions = False
        self.handed_in = False
        self.latest: tuple[float, int, int, int, float] | None = None

    def after_step(self, optimizer: Any) -> None:
        steps, backwards, now = self.steps, self.backwards, perf_counter()
        steps.count += 1
        if steps.count <= LOSSES_KEPT:
            backwards.step_taken()
            if steps.count <= self.warmup:
                weights = (weight for group in optimizer.param_groups for weight in group["params"])
                self.convolutions = self.convolutions or any(weight.dim() in (4, 5) for weight in weights)
        if self.measure != "batches":
            self.latest = (now, steps.count, self.loaded, backwards.passes, self.waited)
            if now >= steps.due:
                self._advance(steps, id(optimizer))

    def after_batch(self, iterator: Any, batch: Any, waited: float) -> None:
        by_batches = self.measure == "batches" or (self.measure == "auto" and not self.steps.count)
        if not (by_batches or sys.modules["torch"].is_grad_enabled()):
            return  # Validation is not training.
        batches, now = self.batches, perf_counter()
        batches.count += 1
        self.loaded += batch_size(iterator, batch)
        self.waited += waited
        if self.loader is None or not self.steps.count:
            workers = getattr(iterator, "_num_workers", 0)
            queued = workers * (getattr(iterator, "_prefetch_factor", None) or 2)
            iterable = bool(getattr(iterator, "_dataset_kind", 0))
            self.loader = {"workers": workers, "queued": queued, "iterable": iterable}
        if by_batches:
            self.latest = (now, batches.count, self.loaded, self.backwards.passes, self.waited)
            if now >= batches.due:
                self._advance(batches, None)

    def _advance(self, series: Series, source: int | None) -> None:
        assert self.latest is not None
        mark = Mark(*self.latest)
        certain = series is self.steps or self.measure == "batches"
        if series.count == 1:
            series.first_time = mark.time
            if certain:
                self.backwards.stop_watching_inputs()
                ending.announce(self.out)
        if series.count == self.warmup:
            series.early = mark
        if series.start is None:
            if self._is_warm(series, mark):
                series.start, series.source = mark, source
                series.due = mark.time + max(self.seconds, 0 if certain else SECONDS_BEFORE_BATCHES_COUNT)
            return
        if not self.handed_in:
            if not self._is_whole(series, series.start, mark, source):
                return
            self._hand_in(series, series.start, mark, complete=True)
        # A rank that stopped alone would hold up the others, which are still being timed.
        if ending.everyone_is_done(self.out, self.ranks):
            ending.stand_still(self.out)
        series.due = mark.time + 0.02

    def _is_warm(self, series: Series, mark: Mark) -> bool:
        age = mark.time - series.first_time
        # Batches that workers prepared during start-up come for free, and would flatter a deep queue.
        drained = not self.loader or self.batches.count > self.loader["queued"] or age > 2 * self.seconds
        return series.count >= self.warmup and age >= WARMUP_SHARE * self.seconds and drained

    def _is_whole(self, series: Series, start: Mark, end: Mark, source: int | None) -> bool:
        """Workers deliver in bursts and optimizers take turns, so the window covers whole cycles."""
        steps = end.steps - start.steps
        workers = self.loader["workers"] if self.loader and end.waited - start.waited > 0.1 * self.seconds else 0
        whole = source == series.source and steps % max(1, workers) == 0
        return steps >= FEWEST_STEPS and (whole or end.time - start.time > 3 * self.seconds)

    def _hand_in(self, series: Series, start: Mark, end: Mark, complete: bool) -> None:
        self.handed_in = True
        steps, seconds = end.steps - start.steps, end.time - start.time
        samples = end.loaded - start.loaded or (end.passes - start.passes) * (self.backwards.input_size or 0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        record = {
            "pid": os.getpid(),
            "kind": series.kind,
            "complete": complete,
            "steps": steps,
            "samples": samples,
            "seconds": seconds,
            "began": time.time() - (perf_counter() - series.first_time),
            "ended": time.time(),
            "waiting": (end.waited - start.waited) / seconds,
            "loader": self.loader if end.loaded > start.loaded else None,
            "convolutions": self.convolutions,
            "losses": self.backwards.losses,
            "peak_bytes": peak,
        }
        ending.hand_in(self.out, record)

    def at_exit(self) -> None:
        """The script ended before the window did: what it ran after warm-up still counts."""
        series = self.steps if self.steps.count and self.measure != "batches" else self.batches
        if self.handed_in or self.latest is None:
            return
        end = Mark(*self.latest)
        for start in (series.start, series.early):
            if start and end.steps - start.steps >= FEWEST_STEPS:
                return self._hand_in(series, start, end, complete=False)
        ending.hand_in(self.out, {})  # Nobody must wait for this process.


def start_timing(config: dict[str, Any]) -> Timer:
    timer = Timer(config)
    on_step(timer.after_step)
    on_batch(timer.after_batch)
    atexit.register(timer.at_exit)
    os.register_at_fork(after_in_child=timer.reset)
    return timer
