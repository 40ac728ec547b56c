import importlib.util
import math

import pytest

from cpulaunch.trials.statistics import (
    Ratio,
    noise,
    paired_ratio,
    rounds_needed,
    t_critical,
)
from tests.running import REPOSITORY

spec = importlib.util.spec_from_file_location("simulation", REPOSITORY / "scripts/benchmarks/simulation.py")
simulation = importlib.util.module_from_spec(spec)
spec.loader.exec_module(simulation)


@pytest.mark.parametrize(
    ("error_rate", "freedom", "table"),
    [
        (0.05, 1, 12.706),
        (0.05, 2, 4.303),
        (0.05, 3, 3.182),
        (0.05, 10, 2.228),
        (0.01, 7, 3.499),
        (0.001, 120, 3.373),
    ],
)
def test_critical_values_match_the_published_table(error_rate, freedom, table):
    assert t_critical(error_rate, freedom) == pytest.approx(table, abs=0.001)


def test_pairing_cancels_the_level_of_each_round():
    ratio = paired_ratio([(110, 100), (55, 50), (440, 400)])
    assert (ratio.low, ratio.estimate, ratio.high) == pytest.approx((1.1, 1.1, 1.1))


def test_interval_is_students_on_logarithms():
    ratio = paired_ratio([(math.exp(step), 1) for step in (0.1, 0.2, 0.3)])
    assert math.log(ratio.high) == pytest.approx(0.2 + 4.303 * 0.1 / math.sqrt(3), abs=1e-4)


def test_one_pair_proves_nothing():
    assert paired_ratio([(9, 1)]).verdict() == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (1.05, 1.2, "faster"),
        (0.7, 0.9, "slower"),
        (0.99, 1.02, "equivalent"),
        (1.01, 1.02, "equivalent"),
        (0.9, 1.2, "inconclusive"),
    ],
)
def test_verdicts(low, high, verdict):
    assert Ratio(math.sqrt(low * high), low, high, 10).verdict() == verdict


def test_noise_ignores_differences_between_variants():
    assert noise([[100, 100, 100], [5, 5]]) == 0
    assert noise([[100]]) is None


def test_more_variants_or_noise_need_more_rounds():
    assert rounds_needed(1) < rounds_needed(6) < rounds_needed(6, spread=0.1)


@pytest.mark.parametrize(("variants", "stalls"), [(1, 0), (4, 0), (1, 0.1)])
def test_identical_variants_are_rarely_called_different(variants, stalls):
    assert simulation.false_call_rate(variants, 0.05, repeats=600, stalls=stalls) <= 0.05


@pytest.mark.parametrize("variants", [1, 4])
def test_a_tenth_is_found_under_a_twentieth_of_noise(variants):
    assert simulation.detection_rate(variants, 0.05, repeats=400) >= 0.90
