"""Counts steps, waits and fetches for the watcher. The config names the folder for counter files.

The job never waits for the watcher and never talks to it, so the watcher may be slow or gone.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from typing import Any

from ..events import on_batch, on_step
from ..imports import after_import
from ..safety import guarded
from .fetches import FetchClock
from .sheet import Sheet
from .steps import StepClock


class _Process:
    """This process's counters, made on first use: most Pythons of a job never count anything."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.forget()

    def forget(self) -> None:
        """A forked child must not write to its parent's file."""
        self._sheet: Sheet | None = None
        self._steps: StepClock | None = None
        self._fetches: FetchClock | None = None

    @property
    def sheet(self) -> Sheet:
        self._sheet = self._sheet or Sheet(self._folder)
        return self._sheet

    @property
    def steps(self) -> StepClock:
        self._steps = self._steps or StepClock(self.sheet)
        return self._steps

    @property
    def fetches(self) -> FetchClock:
        self._fetches = self._fetches or FetchClock(self.sheet)
        return self._fetches


def install(config: dict[str, str]) -> None:
    process = _Process(config["folder"])
    os.register_at_fork(after_in_child=process.forget)

    def count_step(optimizer: Any) -> None:
        process.steps.optimizer_stepped()

    def count_batch(iterator: Any, batch: Any, waited: float) -> None:
        process.steps.batch_arrived(iterator, waited)

    on_step(count_step)
    on_batch(count_batch)
    after_import("torch", lambda torch: _note_thread_changes(torch, process))
    after_import("torch.utils.data.dataloader", lambda module: _time_epoch_starts(module, process))
    after_import("torch.utils.data._utils.fetch", lambda module: _time_fetches(module, process))


def _note_thread_changes(torch: Any, process: _Process) -> None:
    original = torch.set_num_threads

    @guarded
    def note_caller(count: int, caller: Any) -> None:
        if caller.f_code.co_name != "_worker_loop" and torch.get_num_threads() == count:
            process.sheet.set("script_threads", count)
            process.sheet.set("script_line", caller.f_lineno)
            process.sheet.set_text(os.path.basename(caller.f_code.co_filename))

    @functools.wraps(original)
    def set_num_threads(count: int) -> None:
        original(count)
        note_caller(count, sys._getframe(1))

    torch.set_num_threads = set_num_threads


def _time_epoch_starts(dataloader: Any, process: _Process) -> None:
    """Workers are forked or spawned before the first `next`, and the model waits for that too."""
    original = dataloader.DataLoader._get_iterator

    @guarded
    def count_epoch_start(seconds: float) -> None:
        process.steps.epoch_started(seconds)

    @functools.wraps(original)
    def _get_iterator(loader: Any) -> Any:
        started = time.perf_counter()
        iterator = original(loader)
        count_epoch_start(time.perf_counter() - started)
        return iterator

    dataloader.DataLoader._get_iterator = _get_iterator


def _time_fetches(module: Any, process: _Process) -> None:
    @guarded
    def start_fetch() -> None:
        process.fetches.start()

    @guarded
    def stop_fetch() -> None:
        process.fetches.stop()

    def timed(original: Any) -> Any:
        @functools.wraps(original)
        def fetch(fetcher: Any, *args: Any, **kwargs: Any) -> Any:
            start_fetch()
            try:
                return original(fetcher, *args, **kwargs)
            finally:
                stop_fetch()

        return fetch

    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        fetcher.fetch = timed(fetcher.fetch)
