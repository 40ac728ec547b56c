"""Reads the progress that the hook logs, and finds the timed window in it. Times leave out the pauses."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cpulaunch._hook.trial.progress import KINDS
from cpulaunch.trials.measurement import OK, Method, Observation

FEWEST_STEPS = 3
WARMUP_SHARE = 0.2
_LONGEST_WARMUP = 60.0  # For a feature that never says that it has finished.
SECONDS_UNTIL_CERTAIN = 15.0  # How long a better kind of step has to show up.


class Mark(NamedTuple):
    time: float
    steps: int
    loaded: int  # Samples from DataLoaders.
    passed: int  # Samples of backward passes.
    batches: int
    waited: float  # Seconds, for batches.
    warming_up: bool
    peak_bytes: int


class ProgressLog:
    """That of one process."""

    def __init__(self, path: str, method: Method) -> None:
        self.path, self.method = path, method
        self.facts: dict[str, Any] = {"kind": None}
        self.marks: list[Mark] = []
        self.start: int | None = None  # The index of the first mark after the warm-up.
        self.ended = False
        self._offset = 0
        self._logged: Mark | None = None

    def read(self, running_time: Callable[[float], float]) -> None:
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            text = file.read().rpartition(b"\n")[0]
        self._offset += len(text) + bool(text)
        for line in map(json.loads, text.splitlines()):
            if isinstance(line, list):
                self._add(Mark(*line), running_time)
                continue
            if line["kind"] != self.facts["kind"]:
                self.marks, self.start = [], None
            self.facts = line

    def _add(self, logged: Mark, running_time: Callable[[float], float]) -> None:
        mark = logged._replace(time=running_time(logged.time), waited=0.0)
        if self.marks and self._logged:
            # A pause lengthens a wait for data as often as a step does.
            share = (logged.waited - self._logged.waited) / max(logged.time - self._logged.time, 1e-9)
            mark = mark._replace(waited=self.marks[-1].waited + min(share, 1) * (mark.time - self.marks[-1].time))
        self._logged = logged
        self.marks.append(mark)
        if mark.warming_up and mark.time - self.marks[0].time < _LONGEST_WARMUP:
            self.start = None  # A new shape had its kernels timed, which no later run will pay for.
        if self.start is None and self._is_warm(mark):
            self.start = len(self.marks) - 1

    def _is_warm(self, mark: Mark) -> bool:
        age, window, loader = mark.time - self.marks[0].time, self.method.seconds, self.facts["loader"]
        # Batches that workers prepared during start-up come for free, and would flatter a deep queue.
        drained = not loader or mark.batches > loader["queued"] or age > 2 * window
        least_age = WARMUP_SHARE * window if self.facts["certain"] else SECONDS_UNTIL_CERTAIN
        return (
            mark.steps >= self.method.warmup
            and age >= least_age
            and drained
            and not (mark.warming_up and age < _LONGEST_WARMUP)
        )

    def _ends(self) -> tuple[Mark, Mark] | None:
        """Of the window so far. For a script that ended early, all after its first steps counts."""
        early = (index for index, mark in enumerate(self.marks) if self.ended and mark.steps >= self.method.warmup)
        for index in (self.start, next(early, None)):
            if index is not None and self.marks[-1].steps - self.marks[index].steps >= FEWEST_STEPS:
                return self.marks[index], self._last_whole_cycle(index)
        return None

    def _last_whole_cycle(self, index: int) -> Mark:
        """Workers that are waited for deliver in bursts of one batch each."""
        first, last = self.marks[index], self.marks[-1]
        workers = self.facts["loader"]["workers"] if self.facts["loader"] else 0
        if workers < 2 or last.waited - first.waited < 0.1 * (last.time - first.time):
            return last
        later = (mark for mark in self.marks[:index:-1] if mark.steps - first.steps >= FEWEST_STEPS)
        whole = next((mark for mark in later if (mark.batches - first.batches) % workers == 0), first)
        return last if last.time - first.time > 3 * self.method.seconds and whole.time < last.time / 2 else whole

    @property
    def window(self) -> Window | None:
        ends = self._ends()
        if ends is None or ends[1].time <= ends[0].time:
            return None
        first, last = ends
        samples = last.loaded - first.loaded or last.passed - first.passed
        seconds = last.time - first.time
        loader = self.facts["loader"] if last.loaded > first.loaded else None
        return Window(seconds, last.steps - first.steps, samples, (last.waited - first.waited) / seconds, loader)

    @property
    def seconds(self) -> float:
        window = self.window
        return window.seconds if window else 0.0


class Window(NamedTuple):
    seconds: float
    steps: int
    samples: int
    waiting: float  # The share spent waiting for batches.
    loader: dict[str, Any] | None


def side_by_side(logs: Iterable[ProgressLog]) -> list[ProgressLog]:
    """The processes that train together. A wrapper's earlier stages do not add to the rate."""

    def priority(log: ProgressLog) -> tuple[object, ...]:
        return log.seconds >= log.method.seconds, not log.ended, KINDS.index(log.facts["kind"]), log.seconds

    marked = [log for log in logs if log.marks and not (log.ended and log.window is None)]
    if not marked:
        return []
    main = max(marked, key=priority)
    alike = (log for log in marked if log.facts["kind"] == main.facts["kind"])
    return [log for log in alike if _last_time(log) >= main.marks[0].time and _last_time(main) >= log.marks[0].time]


def _last_time(log: ProgressLog) -> float:
    return log.marks[-1].time if log.ended else math.inf


def joint_result(logs: Sequence[ProgressLog], peak_bytes: int) -> Observation:
    """Rates add up over ranks, and losses are their means."""
    windows = [window for log in logs if (window := log.window)]
    counted = "samples" if all(window.samples for window in windows) else "steps"
    rate = sum(getattr(window, counted) / window.seconds for window in windows)
    means = (sum(losses) / len(losses) for losses in zip(*(log.facts["losses"] for log in logs)))
    losses = tuple(mean if math.isfinite(mean) else None for mean in means)
    traits = {"measure": logs[0].facts["kind"], "layers": logs[0].facts["layers"], "processes": len(windows)}
    traits.update(loader=windows[0].loader, waiting=windows[0].waiting, draws=logs[0].facts["draws"])
    traits["step_seconds"] = windows[0].seconds / windows[0].steps
    traits["rank_bytes"] = sum(log.marks[-1].peak_bytes for log in logs)  # without workers and launchers
    return Observation(OK, rate, f"{counted}/s", peak_bytes=peak_bytes, losses=losses, traits=traits)
