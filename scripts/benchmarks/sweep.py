"""Eight short runs as a sweep, in a loop and under xargs; and what dispatching a run costs."""

from __future__ import annotations

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import CPULAUNCH, Options, workload

DEFAULT_MODELS = ("tabular",)
RUNS, STEPS = 8, 50
SWEEP = (sys.executable, "-m", "cpulaunch", "sweep", "--quiet")


def _seconds(line: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(line, shell=True, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began


def _short_runs(model: str, options: Options) -> None:
    script = shlex.join([*workload(model), "--steps", str(STEPS)])
    python, cpus = f"{shlex.quote(sys.executable)} {script}", len(os.sched_getaffinity(0))
    xargs = f"xargs -P {min(cpus, RUNS)} -I RUN {python}"
    numbers = ",".join(map(str, range(RUNS)))
    lines = {
        "xargs -P": f"seq {RUNS} | {xargs}",
        "for loop": f"for run in $(seq {RUNS}); do {python}; done",
        "xargs -P with OMP_NUM_THREADS": f"seq {RUNS} | OMP_NUM_THREADS={max(cpus // RUNS, 1)} {xargs}",
        "sweep": f"{shlex.join(SWEEP)} --param n={numbers} --env N={{n}} {script}",
        "sweep --fast": f"{shlex.join(SWEEP)} --param n={numbers} --env N={{n}} --fast {script}",
    }
    kept = ("xargs -P with OMP_NUM_THREADS", "sweep --fast", *(options.only or lines))
    times: dict[str, list[float]] = {name: [] for name in lines if name in kept}
    _seconds(f"{shlex.join(CPULAUNCH)} --fast {script}")  # builds the kernels, and fills the page cache
    for number in range(options.rounds):
        for name in list(times)[:: 1 if number % 2 else -1]:
            times[name].append(_seconds(lines[name]))
            print(f"{model}, {name}: {times[name][-1]:.1f} s", file=sys.stderr, flush=True)
    medians = {name: statistics.median(values) for name, values in times.items()}
    best = min(seconds for name, seconds in medians.items() if not name.startswith("sweep"))
    print(f"\n| {RUNS} runs of {model}, {STEPS} steps each | seconds | against the best peer |\n|---|---|---|")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.1f} | {best / seconds:.2f} |", flush=True)


def _dispatch(count: int) -> None:
    """In one slot, of a program that ends at once. So the time from one start to the next is all ours."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runs.csv").write_text("\n".join(["n", *map(str, range(count))]))
        cpu = str(min(os.sched_getaffinity(0)))
        seconds = _seconds(
            shlex.join([*SWEEP, "--cpus", cpu, "--dir", folder, "--runs", f"{folder}/runs.csv", "true", "{n}"])
        )
        entries = map(json.loads, Path(folder, "record.jsonl").read_text().splitlines())
        starts = [entry["started"] for entry in entries if "started" in entry]
    tenth = count // 10
    first, last = (starts[tenth] - starts[0]) / tenth, (starts[-1] - starts[-1 - tenth]) / tenth
    print(f"| {count} | {first * 1000:.1f} | {last * 1000:.1f} | {seconds / count * 1000:.1f} |", flush=True)


def run(options: Options) -> None:
    for model in options.models if options.only != ("dispatch",) else ():
        _short_runs(model, options)
    if "dispatch" in options.only or not options.only:
        print("\n| runs | ms a run: first tenth | last tenth | whole command |\n|---|---|---|---|")
        for count in (100, 10_000):
            _dispatch(count)
