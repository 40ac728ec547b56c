"""What the trials so far say about each choice.

The logarithm of a trial's speed is modelled as the machine's level, which drifts, plus one effect for
each choice that was made, plus noise. So one trial can try several choices at once, and every trial
informs about all the choices in it. The fit is a Kalman filter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

# Candidate noise levels, each with how plausible it is before any trial.
NOISE_LEVELS = {0.01: 0.05, 0.02: 0.15, 0.04: 0.3, 0.08: 0.3, 0.14: 0.15, 0.25: 0.05}
DRIFT_SHARE = 0.25
SURPRISING = 1.5  # In standard deviations.
LEVEL = 0
NORMAL = NormalDist()


@dataclass(frozen=True)
class Prior:
    """The expected change of log speed that a choice brings, and how far off that may be."""

    mean: float
    spread: float


class Belief:
    """Effects are numbered from 0 in the order of the priors; None stands for the default's effect, 0."""

    def __init__(self, priors: Sequence[Prior], noise: float) -> None:
        self.noise = noise
        self.log_likelihood = math.log(NOISE_LEVELS[noise])
        self._mean = [0.0, *(prior.mean for prior in priors)]
        variances = [1e4, *(prior.spread**2 for prior in priors)]
        self._covariance = [[v if i == j else 0.0 for j in range(len(variances))] for i, v in enumerate(variances)]

    def _forecast(self, effects: Iterable[int]) -> tuple[float, float, list[float]]:
        """A trial's expected result, its variance, and its covariance with everything unknown."""
        used = [LEVEL, *(effect + 1 for effect in effects)]
        links = [sum(row[index] for index in used) for row in self._covariance]
        return sum(self._mean[i] for i in used), sum(links[i] for i in used) + self.noise**2, links

    def observe(self, effects: Iterable[int], log_speed: float) -> None:
        expected, variance, links = self._forecast(effects)
        surprise = log_speed - expected
        self.log_likelihood -= (math.log(variance) + surprise**2 / variance) / 2
        for i, link in enumerate(links):
            gain = link / variance
            self._mean[i] += gain * surprise
            self._covariance[i] = [old - gain * other for old, other in zip(self._covariance[i], links)]
        self._covariance[LEVEL][LEVEL] += (DRIFT_SHARE * self.noise) ** 2

    def difference(self, first: int | None, second: int | None = None) -> Prior:
        return self._sum([(index + 1, sign) for index, sign in ((first, 1), (second, -1)) if index is not None])

    def total(self, effects: Iterable[int]) -> Prior:
        return self._sum([(index + 1, 1) for index in effects])

    def _sum(self, signed: Sequence[tuple[int, int]]) -> Prior:
        variance = sum(a * b * self._covariance[i][j] for i, a in signed for j, b in signed)
        return Prior(sum(sign * self._mean[i] for i, sign in signed), math.sqrt(max(variance, 0.0)))

    def worth(self, effects: Iterable[int], rivals: Iterable[tuple[int | None, int | None]]) -> float:
        """The gain to expect from what a trial teaches about rival choices (the knowledge gradient)."""
        _, variance, links = self._forecast(effects)
        total = 0.0
        for pair in rivals:
            first, second = (0.0 if index is None else links[index + 1] for index in pair)
            movement = abs(first - second) / math.sqrt(variance)
            if movement > 1e-9:
                gap = -abs(self.difference(*pair).mean) / movement
                total += movement * (gap * NORMAL.cdf(gap) + NORMAL.pdf(gap))
        return total


def _likeliest(priors: Sequence[Prior], trials: Sequence[tuple[Iterable[int], float]]) -> Belief:
    """The belief under the noise level that explains the trials best."""
    beliefs = [Belief(priors, noise) for noise in NOISE_LEVELS]
    for belief in beliefs:
        for effects, log_speed in trials:
            belief.observe(effects, log_speed - trials[0][1])
    return max(beliefs, key=lambda belief: belief.log_likelihood)


def fit(priors: Sequence[Prior], trials: Sequence[tuple[Iterable[int], float]]) -> Belief:
    """A choice far outside its prior gets a wider one, or its companions in a trial would share the blame."""
    belief = _likeliest(priors, trials)
    widened = list(priors)
    for index, prior in enumerate(priors):
        distance = abs(belief.difference(index).mean - prior.mean)
        if distance > SURPRISING * prior.spread:
            widened[index] = Prior(prior.mean, SURPRISING * distance)
    return belief if widened == list(priors) else _likeliest(widened, trials)
