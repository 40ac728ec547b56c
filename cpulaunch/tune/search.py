"""Decides which mix of choices to try next, and which is the best so far. Runs nothing itself."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from cpulaunch.settings.accelerations import FAST
from cpulaunch.tune.belief import Prior, fit
from cpulaunch.tune.candidates import Choice

Mix = frozenset[int]  # Indexes of choices, at most one of each group. Empty for the default.

MOST_CHANGES = 3
WORTH_A_TRIAL = 0.0003
SMALLEST_EFFECT = 0.01
LOSER_SIGMAS = 1.5


class Search:
    def __init__(self, choices: Sequence[Choice], earlier: Mapping[str, object]) -> None:
        self.choices = choices
        self.trials: list[tuple[Mix, float]] = []
        self.failed: dict[int, str] = {}
        self._durations: list[tuple[Mix, float]] = []
        self._suspects: set[int] = set()
        self._banned: set[Mix] = set()
        likely = {**dict.fromkeys(FAST, True), **earlier}
        opening = {choice.group: i for i, choice in enumerate(choices) if likely.get(choice.setting) == choice.value}
        self._opening: Mix | None = frozenset(opening.values())
        self.belief = fit([choice.prior for choice in choices], [])

    def values(self, mix: Mix) -> dict[str, object]:
        return {self.choices[index].setting: self.choices[index].value for index in sorted(mix)}

    def trials_with(self, index: int) -> int:
        return sum(index in mix for mix, _ in self.trials)

    def record(self, mix: Mix, speed: float, duration: float) -> None:
        self.trials.append((mix, math.log(speed)))
        self._durations.append((mix, duration))
        self._suspects -= mix
        self.belief = fit([choice.prior for choice in self.choices], self.trials)

    def record_failure(self, mix: Mix, reason: str) -> None:
        """Blame falls on the choice that has never worked. Several such are then tried one at a time."""
        unproven = {index for index in mix if not self.trials_with(index)}
        if len(unproven) == 1:
            self.failed[unproven.pop()] = reason
        self._suspects |= unproven
        self.rule_out(mix)

    def rule_out(self, mix: Mix) -> None:
        if mix:
            self._banned.add(mix)

    def duration(self, mix: Mix) -> float:
        """Seconds that a trial of the mix will take. Compiling is quicker the second time."""
        slow = mix - self.without_slow_starts(mix)
        ordinary = (time for other, time in self._durations if other == self.without_slow_starts(other))
        usual = statistics.median(ordinary)
        estimates = [usual]
        for index in slow:
            times = [time for other, time in self._durations if index in other]
            estimates.append(times[-1] if times else usual * self.choices[index].cost)
        return max(estimates)

    def _holder(self, mix: Mix, group: str) -> int | None:
        return next((index for index in mix if self.choices[index].group == group), None)

    def _with(self, mix: Mix, group: str, index: int | None) -> Mix:
        kept = frozenset(other for other in mix if self.choices[other].group != group)
        return kept if index is None else kept | {index}

    def best(self) -> Mix:
        """A mix that was tried may be known to gain, while it is still open which of its parts does."""

        def assured(mix: Mix) -> float:
            total = self.belief.total(mix)
            return total.mean - total.spread / 2 - sum(map(self._hurdle, mix))

        leaders = self._leaders()
        mixes = {mix for mix, _ in self.trials}
        mixes |= {mix - {index} for mix in mixes for index in mix}
        return max([leaders, *sorted(mixes - self._banned, key=sorted)], key=assured)

    def _hurdle(self, index: int) -> float:
        """A choice that slows every start must gain more to be worth it."""
        return SMALLEST_EFFECT * self.choices[index].cost

    def without_slow_starts(self, mix: Mix) -> Mix:
        return frozenset(index for index in mix if self.choices[index].cost == 1)

    def _leaders(self) -> Mix:
        """In each group the choice that leads, if its lead is more than a guess."""
        scores = {}
        for index in range(len(self.choices)):
            effect = self.belief.difference(index)
            if self.trials_with(index) and effect.mean > max(self._hurdle(index), effect.spread / 2):
                scores[index] = effect.mean - effect.spread / 2
        mix: Mix = frozenset()
        for index in sorted(scores, key=lambda index: -scores[index]):
            if self._holder(mix, self.choices[index].group) is None and mix | {index} not in self._banned:
                mix |= {index}
        return mix

    def against_best(self, index: int, best: Mix) -> Prior:
        return self.belief.difference(index, self._holder(best, self.choices[index].group))

    def is_loser(self, index: int, best: Mix) -> bool:
        effect = self.against_best(index, best)
        return index not in best and bool(self.trials_with(index)) and effect.mean < -LOSER_SIGMAS * effect.spread

    def _moves(self, best: Mix) -> Iterator[tuple[str, int | None]]:
        for index, choice in enumerate(self.choices):
            if index in best:
                yield choice.group, None
            elif index not in self.failed and not self.is_loser(index, best):
                yield choice.group, index

    def _may_try(self, mix: Mix, seconds: float) -> bool:
        unproven = sum(not self.trials_with(index) for index in mix)
        alone = unproven == 1 or not self._suspects & mix
        return mix not in self._banned and alone and self.duration(mix) <= seconds

    def propose(self, seconds: float) -> Mix | None:
        """The trial that teaches most for its time; None when none fits or is worth it."""
        opening, self._opening = self._opening, None
        if opening and self._may_try(opening, seconds):
            return opening
        best = self.best()
        moves = list(self._moves(best))
        rivals = [(index, self._holder(best, group)) for group, index in moves]
        usual = self.duration(frozenset())

        def worth(mix: Mix) -> float:
            return self.belief.worth(mix, rivals) * usual / self.duration(mix) if self._may_try(mix, seconds) else 0

        mix = best
        for _ in range(MOST_CHANGES):
            mix = max([mix, *(self._with(mix, group, index) for group, index in moves)], key=worth)
        return mix if worth(mix) >= WORTH_A_TRIAL else None
