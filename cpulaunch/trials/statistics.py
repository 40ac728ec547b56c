"""Paired ratios with intervals, and the verdict that they support."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

ERROR_RATE = 0.05
DEFAULT_MARGIN = 0.03
SMALLEST_GAIN = 0.005  # An interval must clear 1 by this much, which keeps false calls under the error rate.
NOISY = 0.8  # Noise beyond this share of the gain that is looked for gets a remark.
# The gain that the default number of rounds finds, and the spread between fresh processes that it allows for.
GAIN_IN_TURNS, NOISE_IN_TURNS = 0.05, 0.02
GAIN_APART, NOISE_APART = 0.10, 0.05

FASTER, SLOWER, EQUIVALENT, INCONCLUSIVE = "faster", "slower", "equivalent", "inconclusive"


@dataclass(frozen=True)
class Ratio:
    estimate: float
    low: float
    high: float
    pairs: int

    def verdict(self, margin: float = DEFAULT_MARGIN) -> str:
        if self.low > 1 / (1 + margin) and self.high < 1 + margin:
            return EQUIVALENT
        if self.low > 1 + SMALLEST_GAIN:
            return FASTER
        return SLOWER if self.high < 1 / (1 + SMALLEST_GAIN) else INCONCLUSIVE


def _t_coverage(angle: float, freedom: int) -> float:
    """P(|T| < t) with angle = atan(t / sqrt(freedom)): a finite series for whole degrees of freedom."""
    cosine = math.cos(angle)
    odd = freedom % 2
    term, total = (cosine if odd else 1.0), 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total


@functools.cache
def t_critical(error_rate: float, freedom: int) -> float:
    """The value that Student's |T| exceeds with the given probability."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_coverage(middle, freedom) < 1 - error_rate else (low, middle)
    return math.sqrt(freedom) * math.tan(high)


def paired_ratio(pairs: Sequence[tuple[float, float]], error_rate: float = ERROR_RATE) -> Ratio:
    """The geometric mean of first / second. Pairing by round cancels the machine's slow drift."""
    logs = [math.log(first / second) for first, second in pairs]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return Ratio(math.exp(mean), 0.0, math.inf, len(logs))
    reach = t_critical(error_rate, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    reach = min(reach, 50.0)  # Two wild pairs would overflow exp().
    return Ratio(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach), len(logs))


def corrected(comparisons: int) -> float:
    """Bonferroni's share of the error rate, so that it holds for the whole table."""
    return ERROR_RATE / max(1, comparisons)


def noise(groups: Sequence[Sequence[float]]) -> float | None:
    """The relative spread between runs of the same thing, pooled over the groups."""
    repeated = [[math.log(value) for value in group] for group in groups if len(group) > 1]
    freedom = sum(len(group) - 1 for group in repeated)
    if freedom < 2:
        return None
    return math.sqrt(sum(statistics.variance(group) * (len(group) - 1) for group in repeated) / freedom)


def default_rounds(comparisons: int, turns: bool) -> int:
    return rounds_needed(comparisons, GAIN_IN_TURNS, NOISE_IN_TURNS) if turns else rounds_needed(comparisons)


def rounds_needed(comparisons: int, gain: float = GAIN_APART, spread: float = NOISE_APART, power: float = 0.94) -> int:
    """How many rounds find a true gain, under that spread between runs, with about that probability."""
    effect = (math.log1p(gain) - math.log1p(SMALLEST_GAIN)) / (spread * math.sqrt(2))
    for rounds in range(3, 1000):
        critical = t_critical(corrected(comparisons), rounds - 1)
        score = (effect * math.sqrt(rounds) - critical) / math.sqrt(1 + critical**2 / (2 * (rounds - 1)))
        if statistics.NormalDist().cdf(score) >= power:
            return rounds
    return 1000
