"""Spends a time budget: first on changing one setting at a time, then on confirming the best against the default.

The search starts from --fast. Each race holds the best settings so far and a few that differ from them in one.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cpulaunch.errors import UserError
from cpulaunch.trials import statistics as stats
from cpulaunch.trials.experiment import Values
from cpulaunch.trials.measurement import HUNG, OK, Observation, loss_shift
from cpulaunch.tune import fidelity
from cpulaunch.tune.candidates import Candidate

MOST_CHALLENGERS = 5
MOST_TRIES = 3
SMALLEST_EFFECT = 0.01
NOISE_IN_TURNS = 0.03  # Between fresh processes. A search has too few repeats to measure it.
FEWEST_PAIRS, MOST_PAIRS = 3, 12
CONFIRMING_SHARE = 0.5
# Two-sided rates. A default is wrongly replaced in at most 2.5% + 9 early checks of 0.1% of all cases.
FINAL_ERROR_RATE, EARLY_ERROR_RATE = 0.05, 0.002
PRECISE_ENOUGH = 1.03
# In first trials' times. That one reads cold files, and later ones share their start-up, so they take less.
TRIALS_TO_CONFIRM, TRIALS_TO_SEARCH = 4, 10
MOST_GROWTH = 1.5
PATIENCE = 4.0  # A trial that takes this many times its expected time is hung, or a sure loser.


class Tried(NamedTuple):
    phase: str  # search or confirm
    values: Values
    result: Observation


def _memory_fault(candidate: Candidate, result: Observation, reference: Observation) -> str | None:
    """An allocator that takes far more in the first seconds may well run out of memory later."""
    growth = (result.peak_bytes or 0) / (reference.peak_bytes or math.inf)
    return f"needs {growth:.1f}x the memory" if candidate.setting == "allocator" and growth > MOST_GROWTH else None


@dataclass
class Search:
    """Holds its findings at every moment, so that an interrupted run can still report them."""

    budget: float
    start: Values
    race: Callable[[Sequence[Values], float], Sequence[Observation]]  # Takes settings, and a timeout for each.
    speed: Callable[[float], float]
    list_candidates: Callable[[Mapping[str, Any]], Sequence[Candidate]]  # Takes what the first trial showed.
    capacity: Callable[[], int] = lambda: 1  # How many can take turns.
    on_trial: Callable[[Tried, float], None] = lambda tried, elapsed: None
    clock: Callable[[], float] = time.monotonic
    warn: Callable[[str], None] = lambda text: None

    history: list[Tried] = field(default_factory=list)
    candidates: Sequence[Candidate] = ()
    effects: dict[Candidate, list[float]] = field(default_factory=dict)  # Logarithms of speed with it / without it.
    failed: dict[Candidate, str] = field(default_factory=dict)
    best: Values = field(default_factory=dict)
    pairs: list[tuple[Observation, Observation]] = field(default_factory=list)  # Of the best, and of the default.
    confirmed: bool = False
    reason: str = "the search was interrupted"

    def __post_init__(self) -> None:
        self._began = self.clock()
        self._usual = 0.0  # Seconds that a trial adds to a race.
        self._pair = math.inf  # Seconds for a race of two, which shares less of its start-up.
        self._first_pair: list[tuple[Observation, Observation]] = []  # Of the start, if it was kept.
        self._extra: dict[Candidate, float] = {}  # Seconds that a slow starter was seen to add to that.
        self._gain = 0.0  # Of the best over the default, as a logarithm.

    @property
    def left(self) -> float:
        return self.budget - (self.clock() - self._began)

    @property
    def winner(self) -> Values:
        return self.best if self.confirmed else {}

    @property
    def noise(self) -> float:
        """The spread of one race's ratio."""
        if self.history[-1].result.took_turns:
            return NOISE_IN_TURNS * math.sqrt(2)
        repeats: dict[str, list[float]] = {}
        for _, values, result in self.history:
            repeats.setdefault(repr(values), []).extend([result.value] if result.value else [])
        seen = stats.noise(list(repeats.values()))
        return math.sqrt(2) * (stats.NOISE_APART if seen is None else seen)

    def ratio(self, error_rate: float = FINAL_ERROR_RATE) -> stats.Ratio | None:
        speeds = [(self.speed(ours.value or 1), self.speed(theirs.value or 1)) for ours, theirs in self.pairs]
        return stats.paired_ratio(speeds, error_rate) if speeds else None

    def _race(self, phase: str, launches: Sequence[Values], timeout: float) -> Sequence[Observation]:
        began, results = self.clock(), self.race(launches, timeout)
        if not self._usual or all(result.status == OK for result in results):
            # Trials share their start-up, so a race takes less than their durations add up to.
            overlap = (self.clock() - began) / (sum(result.duration for result in results) or 1) or 1
            ordinary = [result.duration for values, result in zip(launches, results) if not self._slow_starters(values)]
            if ordinary:
                self._usual = overlap * statistics.fmean(ordinary)
                self._pair = 2 * self._usual if len(launches) <= 2 else min(self._pair, 2 * self._usual / overlap)
        for values, result in zip(launches, results):
            self.history.append(Tried(phase, values, result))
            self.on_trial(self.history[-1], self.clock() - self._began)
        return results

    def _slow_starters(self, values: Values) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.cost > 1 and candidate.is_in(values)]

    def _seconds(self, *launches: Values) -> float:
        slow = [candidate for values in launches for candidate in self._slow_starters(values)]
        extra = (self._extra.get(candidate, (candidate.cost - 1) * self._usual) for candidate in slow)
        return max(len(launches) * self._usual, self._pair) + sum(extra)

    def _timeout(self, launches: Sequence[Values]) -> float:
        return max(30.0, PATIENCE * max(map(self._seconds, launches)))

    def _fault(self, result: Observation, reference: Observation | None = None) -> str | None:
        """With a reference, also what the settings in which the two differ do to the samples and the loss."""
        first = self.history[0].result
        if result.status != OK:
            return "too slow for the budget" if result.status == HUNG else f"{result.status}, {result.detail}"
        if result.unit != first.unit:
            return f"measured in {result.unit}, not {first.unit}"
        if loss_shift(result, first) == math.inf:
            return "the loss is not finite"
        if reference is None or reference.status != OK:
            return None
        ours, theirs = (next(t.values for t in self.history if t.result is one) for one in (result, reference))
        changed = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
        repeats = [(t.result, first) for t in self.history[1:] if not t.values and t.result.status == OK]
        return fidelity.fault(changed, result, reference, repeats)

    def _lead(self, ours: Observation, theirs: Observation) -> float:
        return math.log(self.speed(ours.value or 1) / self.speed(theirs.value or 1))

    def run(self) -> None:
        (first,) = self._race("search", [{}], self.budget)
        if first.status == HUNG:
            raise UserError("the first trial took the whole budget; raise --budget, or name a --metric")
        if first.status != OK:
            raise UserError(f"the script fails with default settings ({first.detail}); fix that, then tune", 1)
        self.candidates = queue = list(self.list_candidates(first.traits))
        needed = math.ceil(TRIALS_TO_SEARCH * self._usual)
        too_small = f"a trial takes {self._usual:.0f} s, so tuning needs at least --budget {needed}s"
        if (queue or self.start) and self.budget < needed:
            if self.left < TRIALS_TO_CONFIRM * self._usual:
                self.reason = too_small
                return
            self.warn(f"{too_small}; this one leaves little time to search")
        if self.start:
            default, started = self._race("search", [{}, self.start], self.budget)
            fault = self._fault(default) or self._fault(started, default)
            if fault:
                self.warn(f"the search starts from the default, since its first guess is dropped: {fault}")
            if not fault and self._lead(started, default) > -2 * self.noise:
                # Nothing has chosen these for their luck, so this pair counts for as long as they stay the best.
                self._first_pair = [(started, default)]
                self.best, self.pairs, self._gain = self.start, self._first_pair[:], self._lead(started, default)
            else:
                queue = sorted(queue, key=lambda candidate: not candidate.is_in(self.start))
        self._search(list(queue))
        if self.best:
            self.reason = "the confirmation was interrupted"
            self._check_against_start()
            self._confirm()
        elif not self.candidates:
            self.reason = "none of the searched settings changes anything here"
        else:
            self.reason = "nothing that was tried beat them"
        if self.candidates and not self.effects and not self.failed and len(self.pairs) < 2:
            self.reason = too_small

    def _reserve(self, values: Values) -> float:
        """Time to keep for confirming them: little for a gain far above the noise."""
        pair = self._seconds(values, {})
        wanted = FEWEST_PAIRS + (3 * self.noise / self._gain) ** 2 if self._gain > 0 else MOST_PAIRS
        return (
            max(FEWEST_PAIRS, int(min(wanted, MOST_PAIRS, CONFIRMING_SHARE * self.budget / pair))) * pair + self._usual
        )

    def _next_challengers(self, queue: list[Candidate]) -> list[Candidate]:
        chosen: list[Candidate] = []
        capacity, launches = self.capacity(), [self.best]
        for candidate in queue:
            values = candidate.toggled(self.best)
            room = len(chosen) < min(MOST_CHALLENGERS, capacity - 1 if capacity > 1 else MOST_CHALLENGERS)
            if room and self._seconds(*launches, values) + self._reserve(values) <= self.left:
                chosen.append(candidate)
                launches.append(values)
        return chosen

    def _search(self, queue: list[Candidate]) -> None:
        while challengers := self._next_challengers(queue):
            launches = [self.best, *(candidate.toggled(self.best) for candidate in challengers)]
            reference, *results = self._race("search", launches, self._timeout(launches))
            if self._fault(reference):
                return
            queue = [candidate for candidate in queue if candidate not in challengers]
            leads = {}
            for candidate, result in zip(challengers, results):
                sign = -1 if candidate.is_in(self.best) else 1
                if fault := self._fault(result, reference) or _memory_fault(candidate, result, reference):
                    self.failed.update({candidate: fault} if sign > 0 else {})
                    continue
                if candidate.cost > 1 and sign > 0:
                    self._extra[candidate] = max(0.0, result.duration - reference.duration)
                self.effects.setdefault(candidate, []).append(sign * self._lead(result, reference))
                leads[candidate] = sign * statistics.fmean(self.effects[candidate])
            queue = self._adopt(leads) + queue

    def _adopt(self, leads: Mapping[Candidate, float]) -> list[Candidate]:
        """Takes each clear lead, the largest first. Returns the candidates that deserve another race."""
        again, changed = [], set()
        for candidate in sorted(leads, key=lambda candidate: -leads[candidate]):
            tries, values = len(self.effects[candidate]), candidate.toggled(self.best)
            margin = leads[candidate] - SMALLEST_EFFECT * candidate.cost  # A slow start must gain more.
            if candidate.group in changed:
                continue
            if margin > self.noise / math.sqrt(tries) and self._seconds(values, {}) * 2 <= self.left:
                self.best, self.pairs, self._gain = values, [], self._gain + leads[candidate]
                changed.add(candidate.group)
            elif margin > 0 and tries < MOST_TRIES:
                again.append(candidate)
        return again

    def _check_against_start(self) -> None:
        """Changes that won one by one may lose together. Then the result must not be worse than --fast."""
        if self._first_pair and self.best != self.start:
            launches = [self.best, {}, self.start]
            ours, default, started = self._race("confirm", launches, self._timeout(launches))
            if self._fault(ours, default) or (not self._fault(started) and self._lead(ours, started) < 0):
                self.best, self.pairs, ours = self.start, self._first_pair, started
            if not self._fault(ours) and not self._fault(default):
                self.pairs.append((ours, default))

    def _confirm(self) -> None:
        """The search's own trials would flatter the settings that it picked, so only fresh ones count."""
        while len(self.pairs) < MOST_PAIRS:
            # The first race loads cold files, one launch at a time, so a pair that is badly needed may well fit.
            if self.left < (0.4 if len(self.pairs) < FEWEST_PAIRS else 0.8) * self._seconds(self.best, {}):
                break
            order = -1 if len(self.pairs) % 2 else 1  # Each goes first equally often, which cancels a steady drift.
            launches = [{}, self.best][::order]
            default, ours = self._race("confirm", launches, self._timeout(launches))[::order]
            if fault := self._fault(ours, default) or self._fault(default):
                if self.left <= 0:
                    break
                self.reason = f"a confirming run failed ({fault})"
                return
            self.pairs.append((ours, default))
            if len(self.pairs) >= FEWEST_PAIRS and self._is_settled():
                break
        ratio = self.ratio()
        self.confirmed = ratio is not None and ratio.low > 1 + stats.SMALLEST_GAIN
        self.reason = "the gain was confirmed" if self.confirmed else "fresh runs did not confirm a gain"
        if len(self.pairs) < 2:
            self.reason = "the budget left no time to confirm a gain; raise --budget"

    def _is_settled(self) -> bool:
        strict, usual = self.ratio(EARLY_ERROR_RATE), self.ratio()
        assert strict and usual
        return usual.high < 1 or (strict.low > 1 + stats.SMALLEST_GAIN and usual.high < PRECISE_ENOUGH * usual.estimate)
