"""How far `compare` can be trusted. Its parts, for --only: simulation, copies, comparisons, timing.

`copies` and `comparisons` add to the runs that FOLDER holds, so they can be run in pieces.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import CPULAUNCH, FOREVER, WORKLOADS, Options, run_once, workload
from benchmarks.simulation import detection_rate, false_call_rate
from cpulaunch.trials.measurement import Method
from cpulaunch.trials.statistics import FASTER, SLOWER, default_rounds, noise, paired_ratio
from cpulaunch.trials.turns import race

SLOWED = (str(WORKLOADS / "slowed.py"), *workload("tabular"), *FOREVER)
SLOWDOWN = 5
COPIES = 4
DRAWS = 2000


def simulation(options: Options) -> None:
    print(f"\nSeparate runs with 5% noise: {DRAWS} simulated comparisons for each figure\n")
    print("| variants | rounds | identical called different | the same, with stalls | 10% gain found |")
    print("|---|---|---|---|---|")
    for count in (1, 3, 6):
        rates = [false_call_rate(count, 0.05, DRAWS, stalls) for stalls in (0, 0.1)]
        cells = " | ".join(f"{rate:.1%}" for rate in (*rates, detection_rate(count, 0.05, DRAWS)))
        print(f"| {count} | {default_rounds(count, turns=False)} | {cells} |", flush=True)


def add_to(path, found):
    """Returns all that the file holds."""
    with open(path, "a") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in found)
    return [json.loads(line) for line in path.read_text().splitlines()]


def copies(options: Options) -> None:
    """Within a race the copies are interchangeable, so any two are a round that could have happened.

    That gives rates from real noise without thousands of launches.
    """
    launch = (*CPULAUNCH, "--profile=none", *SLOWED)
    commands = {f"{by}/{n}": ("env", f"SLOWDOWN={by}", *launch) for by in (0, SLOWDOWN) for n in range(COPIES)}
    path = options.folder / "copies.jsonl"
    for _ in range(options.rounds):
        (runs,) = race(commands, Method().seconds)
        if not all(run.value and run.took_turns for run in runs.values()):
            raise SystemExit(f"the copies did not all take turns: {runs}")
        add_to(path, [[[runs[f"{by}/{n}"].value for n in range(COPIES)] for by in (0, SLOWDOWN)]])
    races, rounds, chance = add_to(path, []), default_rounds(1, turns=True), random.Random(0)

    def verdicts(pick):
        return [paired_ratio([pick(*r) for r in chance.choices(races, k=rounds)]).verdict() for _ in range(DRAWS)]

    same = verdicts(lambda plain, slowed: chance.sample(chance.choice((plain, slowed)), 2))
    slower = verdicts(lambda plain, slowed: (chance.choice(slowed), chance.choice(plain)))
    seen = statistics.geometric_mean(a / b for plain, slowed in races for a, b in zip(plain, slowed))
    print(
        f"\n{len(races)} races of {COPIES} plain launches and {COPIES} slowed by {SLOWDOWN}% (seen: {seen - 1:.1%})."
        f" Identical ones differ by ±{noise([group for groups in races for group in groups]):.1%} within a race, and"
        f" by ±{noise([[plain[0] for plain, _ in races]]) or 0:.1%} from race to race.\n"
        f"Of {DRAWS} comparisons of {rounds} rounds drawn from them, identical launches are called different in"
        f" {(same.count(FASTER) + same.count(SLOWER)) / DRAWS:.1%}, and the slowdown is found in"
        f" {slower.count(SLOWER) / DRAWS:.1%}."
    )


def comparisons(options: Options) -> None:
    """Whole runs of the command with its defaults. Nothing is set that could make a launch differ from python."""
    report, path = options.folder / "comparison.json", options.folder / "comparisons.jsonl"
    unchanged = "--allocator system --affinity none --no-huge-pages"
    for by in (SLOWDOWN, 0) * options.rounds:
        flags = ["--fresh", "--json", str(report), "--variant", f"other=SLOWDOWN={by} {unchanged}"]
        began = time.monotonic()
        command = [sys.executable, "-m", "cpulaunch", "compare", *flags, *SLOWED]
        subprocess.run(command, check=True, cwd=options.folder, stdout=sys.stderr)
        add_to(path, [[by, json.loads(report.read_text())["variants"][1]["verdict"], time.monotonic() - began]])
    for by, name, calls in (0, "identical", (FASTER, SLOWER)), (SLOWDOWN, f"{SLOWDOWN}% slower", (SLOWER,)):
        runs = [(verdict in calls, seconds) for other, verdict, seconds in add_to(path, []) if other == by]
        print(
            f"\n{name}: called {' or '.join(calls)} in {sum(call for call, _ in runs)} of {len(runs)} comparisons,"
            f" which took at most {max(seconds for _, seconds in runs):.0f} s."
        )


def timing(options: Options) -> None:
    script = Path(__file__).with_name("step_cost.py")
    result = run_once([*CPULAUNCH, "--profile", "none", str(script), str(10 * options.seconds)])
    print(
        f"\nStep timing adds {result['cost']:.2%} to a {result['step'] * 1000:.2f} ms step of mlp "
        f"({result['low']:.2%} to {result['high']:.2%}, {result['pairs']:.0f} paired blocks)."
    )


def run(options: Options) -> None:
    parts = {part.__name__: part for part in (simulation, copies, comparisons, timing)}
    for name in [name for name in parts if name in options.only] or parts:
        parts[name](options)
