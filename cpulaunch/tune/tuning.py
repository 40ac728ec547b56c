"""Spends a time budget: first on the search, then on confirming its winner against the default."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cpulaunch.errors import UserError
from cpulaunch.trials.measurement import HUNG, OK, REFUSED, Observation, loss_shift
from cpulaunch.trials.statistics import SMALLEST_GAIN, Ratio, alternating_ratio
from cpulaunch.tune.candidates import Choice
from cpulaunch.tune.search import Mix, Search

FEWEST_PAIRS, MOST_PAIRS = 3, 12
CONFIRMING_SHARE = 0.55
# Two-sided rates. A default is wrongly replaced in at most 4% + 9 looks of 0.1% of all cases.
FINAL_ERROR_RATE, EARLY_ERROR_RATE = 0.08, 0.002
PATIENCE = 4.0  # A trial that takes this many times its expected time is hung, or a sure loser.
DEFAULT: Mix = frozenset()

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Tried:
    phase: str  # search or confirm
    values: Values
    result: Observation


@dataclass
class Tuning:
    """Holds its findings at every moment, so that an interrupted run can still report them."""

    budget: float
    measure: Callable[[Values, float], Observation]  # Takes settings and a timeout.
    speed: Callable[[float], float]
    list_choices: Callable[[Mapping[str, Any]], Sequence[Choice]]  # Takes what the first trial showed.
    on_trial: Callable[[Tried, float], None] = lambda tried, elapsed: None
    earlier: Values = field(default_factory=dict)  # The last tuning's winner, which is tried early.
    clock: Callable[[], float] = time.monotonic
    shuffler: random.Random = field(default_factory=random.Random)

    def __post_init__(self) -> None:
        self.began = self.clock()
        self.search = Search([], {})
        self.history: list[Tried] = []
        self.candidate = DEFAULT
        self.pairs: list[tuple[Observation, Observation]] = []  # The candidate's run and the default's.
        self.confirmed = False
        self.reason = "the search was interrupted"

    @property
    def left(self) -> float:
        return self.budget - (self.clock() - self.began)

    @property
    def winner(self) -> Values:
        return self.search.values(self.candidate) if self.confirmed else {}

    def ratio(self, error_rate: float = FINAL_ERROR_RATE) -> Ratio | None:
        speeds = [(self.speed(ours.value or 1), self.speed(theirs.value or 1)) for ours, theirs in self.pairs]
        return alternating_ratio(speeds, error_rate) if speeds else None

    def _try(self, phase: str, mix: Mix, timeout: float) -> Observation:
        values = self.search.values(mix)
        result = self.measure(values, timeout)
        if result.status != REFUSED or not mix:
            self.history.append(Tried(phase, values, result))
            self.on_trial(self.history[-1], self.clock() - self.began)
        return result

    def _fault(self, result: Observation) -> str | None:
        first = self.history[0].result
        if result.status != OK:
            return result.status if result.status == HUNG else f"{result.status}, {result.detail}"
        if result.unit != first.unit:
            return f"measured in {result.unit}, not {first.unit}"
        return "the loss is not finite" if loss_shift(result, first) == math.inf else None

    def run(self) -> None:
        first = self._try("search", DEFAULT, self.budget)
        if first.status == HUNG:
            raise UserError("the first trial took the whole budget; raise --budget, or name a --metric")
        if first.status != OK or first.value is None:
            raise UserError(f"the script fails with default settings ({first.detail}); mend that first", 1)
        self.search = Search(self.list_choices(first.traits), self.earlier)
        self.search.record(DEFAULT, self.speed(first.value), first.duration)
        if not self.search.choices:
            self.reason = "none of the searched settings changes anything here"
            return
        self._search()
        self.candidate = self.search.best()
        if self.left < 2 * self._pair_seconds(self.candidate):  # Better a smaller gain than an unproven one.
            self.candidate = self.search.without_slow_starts(self.candidate) or self.candidate
        if self.candidate:
            self.reason = "the confirmation was interrupted"
            self._confirm()
        elif len(self.history) > 1:
            self.reason = "nothing that was tried beat them"
        else:
            needed = math.ceil((2 * FEWEST_PAIRS + 4) * first.duration)
            self.reason = f"a trial takes {first.duration:.0f} s, so tuning needs at least --budget {needed}s"

    def _pair_seconds(self, mix: Mix) -> float:
        return self.search.duration(mix) + self.search.duration(DEFAULT)

    def _reserve(self) -> float:
        """Time to keep for the confirmation: little for a gain far above the noise."""
        best = self.search.best()
        belief, pair = self.search.belief, self._pair_seconds(best)
        gain = belief.total(best).mean - belief.total(best).spread
        wanted = FEWEST_PAIRS + 2 * (4 * belief.noise / gain) ** 2 if gain > 0 else MOST_PAIRS
        pairs = min(wanted, MOST_PAIRS, CONFIRMING_SHARE * self.budget / pair)
        return max(FEWEST_PAIRS, round(pairs)) * pair

    def _search(self) -> None:
        while True:
            available = self.left - self._reserve()
            if len(self.history) == 1:  # On a tight budget, one try and two pairs beat doing nothing.
                available = self.left - 2 * self._pair_seconds(DEFAULT)
            mix = self.search.propose(available)
            if mix is None:
                return
            expected = self.search.duration(mix)
            result = self._try(
                "search", mix, min(max(PATIENCE * expected, 30), available + self.search.duration(DEFAULT))
            )
            fault = self._fault(result)
            if result.status == REFUSED and mix:
                self.search.rule_out(mix)
            elif fault:
                self.search.record_failure(mix, "too slow for the budget" if fault == HUNG else fault)
            else:
                self.search.record(mix, self.speed(result.value or 1), result.duration)

    def _confirm(self) -> None:
        """The search's own trials would flatter the mix that it picked, so only fresh ones count."""
        order = [self.candidate, DEFAULT]
        self.shuffler.shuffle(order)
        while len(self.pairs) < MOST_PAIRS and self.left >= 0.8 * self._pair_seconds(self.candidate):
            results = {}
            for mix in order:
                expected = self.search.duration(mix)
                results[mix] = self._try("confirm", mix, min(max(PATIENCE * expected, 30), self.left + 2 * expected))
                fault = self._fault(results[mix])
                if fault:
                    self.reason = f"a confirming run failed ({fault})"
                    return
            order.reverse()  # Each goes first equally often, which cancels a steady drift.
            self.pairs.append((results[self.candidate], results[DEFAULT]))
            early = self.ratio(EARLY_ERROR_RATE)
            if early and len(self.pairs) >= FEWEST_PAIRS and (early.low > 1 + SMALLEST_GAIN or early.high < 1):
                break
        ratio = self.ratio()
        self.confirmed = ratio is not None and ratio.low > 1 + SMALLEST_GAIN
        self.reason = "the gain was confirmed" if self.confirmed else "fresh runs did not confirm a gain"
        if ratio is None or ratio.pairs < 2:
            self.reason = "the budget left no time to confirm a gain; raise --budget"
