"""Counts steps, waits and fetches for the watcher. The config names the folder for counter files.

The job never waits for the watcher and never talks to it, so the watcher may be slow or gone.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ..core import torch_internals as internals
from ..core.graphs import results_of
from ..core.patching import patch
from ..core.safety import guarded
from ..core.steps import on_backward, on_batch, on_step, progress
from .clocks import FetchClock, StepClock
from .counters import SITE_BYTES, Counters, new_counters

_GRAPHS_MEASURED = 8  # A step may have several, as in a GAN.


class _Process:
    """This process's counters, made on first use: most Pythons of a job never count anything."""

    def __init__(self) -> None:
        self.folder = ""

    def forget(self) -> None:
        """A forked child must not write to its parent's file."""
        self.__dict__ = {"folder": self.folder}

    @cached_property
    def counters(self) -> Counters:
        return new_counters(self.folder)

    @cached_property
    def steps(self) -> StepClock:
        return StepClock(self.counters)

    @cached_property
    def fetches(self) -> FetchClock:
        return FetchClock(self.counters)


_process = _Process()


def install(config: dict[str, str]) -> None:
    _process.folder = config["folder"]
    os.register_at_fork(after_in_child=_process.forget)

    def count_step(optimizer: Any) -> None:
        _process.steps.optimizer_stepped()

    def count_batch(iterator: Any, batch: Any, waited: float) -> None:
        _process.steps.batch_arrived(iterator, waited)

    def count_backward(loss: Any) -> None:
        if progress.steps or progress.batches:
            stop_counting_backwards()  # they are not needed, and would cost a short step several percent
        else:
            _process.steps.backward_began()

    def measure_graph(loss: Any) -> None:
        if progress.backwards >= _GRAPHS_MEASURED:
            stop_measuring()
        if loss is not None and loss.is_cpu:
            counters, sizes = _process.counters, [math.prod(result.shape) for _, result in results_of(loss)]
            counters.graph_nodes = max(counters.graph_nodes, len(sizes))
            counters.largest_tensor = max([counters.largest_tensor, *sizes])

    stop_measuring = on_backward(measure_graph)
    on_step(count_step)
    on_batch(count_batch)
    stop_counting_backwards = on_backward(count_backward)
    patch("telemetry", "torch:set_num_threads", _noting_caller)
    patch("telemetry", internals.NEW_ITERATOR, _timed_epoch_start)
    for fetch in (internals.FETCH_BY_INDEX, internals.FETCH_FROM_ITERABLE):
        patch("telemetry", fetch, _timed_fetch)


@guarded
def count_model_call(shard_seconds: Sequence[float]) -> None:
    """For --split: each shard's time in one forward or backward pass, or none for a call that ran whole."""
    if _process.folder:
        _process.steps.model_called(shard_seconds)


@guarded
def _note_caller(count: int, caller: Any) -> None:
    # torch's own call, in each DataLoader worker, is not the script's.
    if (
        not caller.f_globals.get("__name__", "").startswith("torch.")
        and sys.modules["torch"].get_num_threads() == count
    ):
        site = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        _process.counters.script_threads, _process.counters.script_site = count, os.fsencode(site)[-SITE_BYTES:]


def _noting_caller(inner: Any) -> Callable[..., Any]:
    def set_num_threads(count: int) -> None:
        inner(count)
        _note_caller(count, sys._getframe(1))

    return set_num_threads


_count_epoch_start = guarded(lambda seconds: _process.steps.epoch_started(seconds), "timing epochs")
_start_fetch = guarded(lambda: _process.fetches.start(), "timing fetches")
_stop_fetch = guarded(lambda: _process.fetches.stop(), "timing fetches")


def _timed_epoch_start(inner: Any) -> Callable[..., Any]:
    """Workers are forked or spawned before the first `next`, and the model waits for that too."""

    def new_iterator(loader: Any) -> Any:
        started = time.perf_counter()
        iterator = inner(loader)
        _count_epoch_start(time.perf_counter() - started)
        return iterator

    return new_iterator


def _timed_fetch(inner: Any) -> Callable[..., Any]:
    def fetch(*args: Any, **kwargs: Any) -> Any:
        _start_fetch()
        try:
            return inner(*args, **kwargs)
        finally:
            _stop_fetch()

    return fetch
