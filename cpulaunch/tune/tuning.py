"""Runs the search on a real script, between the profile entry that it starts from and the one that it saves."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.model import Target
from cpulaunch.profile.file import Entry, read_entries, save_entry
from cpulaunch.profile.lookup import FILE_NAME, best_entry, distrust, profile_path, script_key
from cpulaunch.settings.accelerations import FAST
from cpulaunch.trials.experiment import Experiment, Values
from cpulaunch.trials.measurement import OK, Observation
from cpulaunch.trials.progress import ending_like_ctrl_c, progress
from cpulaunch.tune.candidates import SearchSpace
from cpulaunch.tune.output import name_of
from cpulaunch.tune.search import Search, Tried

_OVERRUN = 1.1  # Of the budget, for a race that is under way.


class Destination:
    """Checked before the first trial, so that no budget is spent on a result that cannot be kept."""

    def __init__(self, target: Target, machine: str, choice: str | None, saving: bool) -> None:
        found = profile_path(target, choice)
        self.path = found or FILE_NAME
        self.saving = saving and (choice is None or found is not None)
        self._key = (script_key(target, os.path.dirname(self.path)), target.args, machine)
        self.in_use: Entry | None = None  # What a plain launch uses today.
        if found and os.path.exists(found):
            reason = distrust(found)
            if reason and self.saving:
                raise UserError(f"{found} {reason}, or name another file with --profile")
            self.in_use = None if reason else best_entry(read_entries(found), *self._key)
        folder = os.path.dirname(os.path.realpath(self.path))
        if self.saving and not os.access(folder, os.W_OK):
            raise UserError(
                f"cannot write a profile in {folder!r}; name another place with --profile, or pass --no-save"
            )

    def divide(self, searched: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The entry's settings that stay as they are, and those that are searched anew."""
        values = dict(self.in_use.settings) if self.in_use else {}
        if values.get("fast"):
            values = {**{name: True for name in FAST if name in searched or "fast" in searched}, **values}
        kept = {name: value for name, value in values.items() if name not in searched}
        if kept.get("fast"):  # The parts that are searched start off, like any other setting.
            kept.update({name: False for name in FAST if name in searched})
        return kept, {name: value for name, value in values.items() if name in searched}

    def save(self, settings: Mapping[str, Any], note: str) -> None:
        save_entry(self.path, *self._key, settings, note)


def run_search(experiment: Experiment, space: SearchSpace, budget: float, quiet: bool) -> tuple[Search, list[int]]:
    """Also returns the signals that interrupted it."""
    runner = experiment.runner
    runner.deadline = time.monotonic() + _OVERRUN * budget
    experiment.repeatable = True
    experiment.announce()

    def race(launches: Sequence[Values], timeout: float) -> list[Observation]:
        variants = {str(number): space.spelled(values) for number, values in enumerate(launches)}
        results = dict(experiment.measure(variants, timeout))
        return [results[name] for name in variants]

    with ending_like_ctrl_c() as signals, progress(quiet) as advance:

        def on_trial(tried: Tried, elapsed: float) -> None:
            text = f"{tried.phase} {name_of(space.spelled(tried.values))}: {tried.result.summary}"
            advance(text, min(1.0, elapsed / budget), budget - elapsed)
            if tried is search.history[0] and tried.result.status != OK:  # No report will follow.
                print(tried.result.traceback, file=sys.stderr)

        search = Search(
            budget,
            space.start,
            race,
            lambda value: runner.method.speed(value),
            space.candidates,
            lambda: runner.capacity,
            on_trial,
            warn=say,
        )
        search.run()
    return search, signals
