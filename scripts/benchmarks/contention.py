"""What is gained when idle OpenMP threads stop spinning while other processes want their CPUs."""

from __future__ import annotations

import statistics
import subprocess

from benchmarks.harness import CPULAUNCH, Options, run_once, workload

# 3 ms is GNU OpenMP's own spin time. Asking for it keeps the hook from changing it, and leaves all else alike.
VARIANTS = (CPULAUNCH, (*CPULAUNCH, "--spin", "3"))


def _gain(model: str, options: Options) -> str:
    """From separate runs: a process that is stopped between turns would misjudge how long it waits for a CPU."""
    ratios = []
    for number in range(options.rounds):
        order = VARIANTS[::-1] if number % 2 else VARIANTS
        found = {words: run_once([*words, *workload(model), "--seconds", str(options.seconds)]) for words in order}
        adaptive, fixed = (found[words]["samples_per_s"] for words in VARIANTS)
        ratios.append(adaptive / fixed)
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def run(options: Options) -> None:
    print("\n| | default ÷ `--spin 3` |\n|---|---|")
    print(f"| loader, with 2 busy workers | {_gain('loader', options)} |", flush=True)
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as neighbour:
        try:
            print(f"| mobile, beside a busy process | {_gain('mobile', options)} |")
        finally:
            neighbour.kill()
