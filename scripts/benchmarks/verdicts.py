"""How far `compare` can be trusted. Its parts, for --only: simulation, identical, timing."""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import CPULAUNCH, Options, run_once, workload
from benchmarks.simulation import detection_rate, false_call_rate
from cpulaunch.trials.statistics import FASTER, SLOWER, paired_ratio, rounds_needed

REPEATS = 2000
COPIES = 4


def simulation(options: Options) -> None:
    print(f"\nSimulation: {REPEATS} seeded comparisons for each figure, at the default number of rounds\n")
    print(
        "| variants | rounds | identical called different, 5% noise | 20% noise | 5% noise and stalls "
        "| 10% gain found, 5% noise |\n|---|---|---|---|---|---|"
    )
    for count in (1, 3, 6):
        rates = [false_call_rate(count, noise, REPEATS, stalls) for noise, stalls in ((0.05, 0), (0.2, 0), (0.05, 0.1))]
        cells = " | ".join(f"{rate:.1%}" for rate in (*rates, detection_rate(count, 0.05, REPEATS)))
        print(f"| {count} | {rounds_needed(count)} | {cells} |", flush=True)


def is_called_different(first, second) -> bool:
    return paired_ratio(list(zip(first, second))).verdict() in (FASTER, SLOWER)


def identical(options: Options) -> None:
    """Copies of the default that differ in a variable which nothing reads."""
    raw = options.folder / "identical.json"
    flags = ["--fresh", "--rounds", str(options.rounds), "--seconds", "1", "--json", str(raw)]
    flags += ["--vary", "COPY_NUMBER=" + ",".join(map(str, range(COPIES)))]
    command = [sys.executable, "-m", "cpulaunch", "compare", *flags, *workload("mlp"), "--seconds", "86400"]
    subprocess.run(command, check=True, cwd=options.folder, stdout=sys.stderr)
    report = json.loads(raw.read_text())
    copies = [variant["values"] for variant in report["variants"][1:]]
    calls = [is_called_different(*pair) for pair in itertools.combinations(copies, 2)]
    # Within a round the copies are interchangeable, so every way of picking two is a comparison that
    # could have happened. That gives a rate from real noise without thousands of launches.
    shuffler, rounds = random.Random(0), list(zip(*copies))
    drawn = [is_called_different(*zip(*(shuffler.sample(runs, 2) for runs in rounds))) for _ in range(REPEATS)]
    print(
        f"\nReal runs of mlp, {COPIES} identical variants in {options.rounds} rounds, "
        f"noise ±{report['noise'] or 0:.0%}: "
        f"{sum(calls)} of {len(calls)} pairs called different; "
        f"{sum(drawn) / REPEATS:.1%} of {REPEATS} pairings redrawn from the same runs."
    )


def timing(options: Options) -> None:
    script = Path(__file__).with_name("step_cost.py")
    result = run_once([*CPULAUNCH, "--profile", "none", str(script), str(10 * options.seconds)])
    print(
        f"\nStep timing adds {result['cost']:.2%} to a {result['step'] * 1000:.2f} ms step of mlp "
        f"({result['low']:.2%} to {result['high']:.2%}, {result['pairs']:.0f} paired blocks)."
    )


def run(options: Options) -> None:
    parts = {part.__name__: part for part in (simulation, identical, timing)}
    for name in [name for name in parts if name in options.only] or parts:
        parts[name](options)
