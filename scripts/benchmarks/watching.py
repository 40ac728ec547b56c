"""What watching costs, whether its memory stays flat, and what the advised flag gains. --only names parts."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time

import psutil

from .harness import CPULAUNCH, WORKLOADS, Options, Variant, interleave, print_ratios, run_once, workload

STEPS = 1_000_000
_SPAWN = "import os, pty, sys; os.dup2(os.open(os.devnull, 0), 0); pty.spawn(sys.argv[1:])"
ON_TERMINAL = (sys.executable, "-c", _SPAWN, "sh", "-c", 'stty rows 40 cols 120; TERM=xterm exec "$@"', "sh")


def run(options: Options) -> None:
    for part in (throughput, watcher_cpu, million_steps, advised_flag):
        if not options.only or part.__name__ in options.only:
            part(options)


def throughput(options: Options) -> None:
    """On the model with the shortest steps, where the hook weighs most.

    An upper bound: the watcher's timer goes on while its variant is stopped, so it samples more often for each step.
    """
    variants = {
        "unwatched": Variant(CPULAUNCH),
        "--watch in a log": Variant((*CPULAUNCH, "--watch")),
        "--watch on a terminal": Variant((*ON_TERMINAL, *CPULAUNCH, "--watch")),
    }
    results = interleave("watching", variants, options._replace(models=("mlp",)))
    print_ratios("Throughput, as a ratio to an unwatched launch", results, "unwatched")
    rates = [result["samples_per_s"] for result in results["mlp"]["unwatched"]]
    print(f"\nUnwatched runs differ among themselves by {max(rates) / min(rates) - 1:.1%}.")


def _child(launcher: subprocess.Popen, name: str) -> psutil.Process:
    while launcher.poll() is None:
        for process in psutil.Process(launcher.pid).children(recursive=True):
            if process.name().startswith(name):
                return process
        time.sleep(0.2)
    raise SystemExit(f"the launch ended before {name} was seen")


def watcher_cpu(options: Options) -> None:
    """A finer measure than throughput, which is noisy."""
    command = [*ON_TERMINAL, *CPULAUNCH, "--watch", *workload("loader"), "--seconds", "11"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        watcher = _child(launcher, "cpulaunch-watch")

        def nanoseconds() -> int:
            with open(f"/proc/{watcher.pid}/schedstat") as file:
                return int(file.read().split()[0])

        time.sleep(5)
        before = nanoseconds()
        time.sleep(7)
        print(f"\nWith the live view, the watcher uses {(nanoseconds() - before) / 7e9:.2%} of one CPU.")


def million_steps(options: Options) -> None:
    """The watcher samples 20 times as often as usual, so that its timeline fills and is compacted."""
    script = [str(WORKLOADS / "tiny_steps.py"), "--steps"]
    unwatched = run_once([*CPULAUNCH, *script, str(STEPS // 10)])["us_per_step"]
    watched = run_once([*CPULAUNCH, "--watch", *script, str(STEPS // 10)])["us_per_step"]
    print(f"\nThe hook adds {watched - unwatched:.1f} µs to a step.")
    print("\n| steps | job, MiB | watcher, MiB |\n|---|---|---|")
    command = [*CPULAUNCH, "--watch", "--watch-interval", "50ms", *script, str(STEPS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as launcher:
        for line in launcher.stdout:
            word, _, step = line.partition(" ")
            if word == "step" and int(step) * 10 // STEPS in (1, 5, 10):
                sizes = (_child(launcher, name).memory_info().rss / 2**20 for name in ("python", "cpulaunch-watch"))
                print(f"| {int(step):,} | {' | '.join(f'{size:.1f}' for size in sizes)} |", flush=True)


def advised_flag(options: Options) -> None:
    job = [str(WORKLOADS / "symptoms.py"), "slow-storage", "--seconds"]
    report = options.folder / "watching-advice.json"
    run_once([*CPULAUNCH, "--report", str(report), *job, "5"])
    findings = json.loads(report.read_text())["findings"]
    if not findings:
        raise SystemExit(f"the I/O-bound workload got no advice; see {report}")
    flags = findings[0]["flags"]
    gains = []
    for _ in range(min(options.rounds, 3)):
        before, after = (run_once([*CPULAUNCH, *extra, *job, "2"]) for extra in ([], flags.split()))
        gains.append(after["samples_per_s"] / before["samples_per_s"])
    print(f"\nSamples that wait on I/O: `{findings[0]['code']}` advises `{flags}`", end=", ")
    print(f"which gives **{statistics.median(gains):.2f}×** ({min(gains):.2f} to {max(gains):.2f}).")
