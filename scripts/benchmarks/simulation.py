"""Seeded comparisons of made-up runs, through the scheduling and analysis that `compare` uses."""

import math
import random

from cpulaunch.compare.analysis import analyse
from cpulaunch.compare.results import Launch, Results
from cpulaunch.compare.rounds import run_rounds
from cpulaunch.trials.measurement import OK, Method, Observation
from cpulaunch.trials.statistics import FASTER, SLOWER, rounds_needed

DRIFT = 0.01  # A run's share of the machine's slow wandering.


def simulated_verdicts(speeds, noise, seed, stalls=0.0):
    """`speeds` are true ratios to the baseline. With the chance `stalls`, a run is 30% slower."""
    chance = random.Random(seed)
    truth = {str(index): speed for index, speed in enumerate([1.0, *speeds])}
    launches = [Launch(name, "") for name in truth]
    results = Results("", "", "", "", Method("steps"), rounds_needed(len(speeds)), seed, launches)
    level = 0.0

    def measure(name):
        nonlocal level
        level += chance.gauss(0, DRIFT)
        stall = 0.7 if chance.random() < stalls else 1.0
        return Observation(OK, truth[name] * stall * math.exp(level + chance.gauss(0, noise)), "samples/s")

    run_rounds(results, lambda names: ((name, measure(name)) for name in names), lambda run, left: None)
    return [row.verdict for row in analyse(results).rows[1:]]


def false_call_rate(variants, noise, repeats, stalls=0.0):
    """How often any of several identical variants is called faster or slower."""
    tables = (simulated_verdicts([1.0] * variants, noise, seed, stalls) for seed in range(repeats))
    return sum(FASTER in verdicts or SLOWER in verdicts for verdicts in tables) / repeats


def detection_rate(variants, noise, repeats, gain=1.10):
    """How often the one variant with a true gain is called faster."""
    tables = (simulated_verdicts([gain] + [1.0] * (variants - 1), noise, seed) for seed in range(repeats))
    return sum(verdicts[0] == FASTER for verdicts in tables) / repeats
