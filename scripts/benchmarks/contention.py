"""What is gained when idle OpenMP threads stop spinning while other processes want their CPUs.

One process trains, and switches its spinning on and off in turns, so that the host's drift cancels out.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from pathlib import Path

TURN_SECONDS = 0.8


def run(options) -> None:
    from benchmarks.harness import CPULAUNCH

    # 3 ms is GNU OpenMP's own spin time. Asking for it keeps the hook from switching by itself.
    subprocess.run([*CPULAUNCH, "--spin", "3", "--affinity", "none", __file__, str(2 * options.rounds)], check=True)


def _gain(name: str, pairs: int) -> str:
    import torch
    import train
    from _cpulaunch_hook.defaults.contention import Contention

    model, inputs, target = train.MODELS[name]()
    batches, contention = train.batches(inputs, target, workers=2), Contention(False, spare_threads=1)

    def speed(spinning: bool) -> float:
        contention.set_spinning(spinning)
        started, steps = time.perf_counter(), 0
        while time.perf_counter() < started + TURN_SECONDS:
            x, y = next(batches)
            torch.nn.functional.cross_entropy(model(*x), y).backward()
            steps += 1
        return steps / (time.perf_counter() - started)

    speed(True)
    ratios = [speed(False) / speed(True) for _ in range(pairs)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent / "workloads")
    print("\n| | not spinning ÷ spinning |\n|---|---|")
    print(f"| loader, with 2 busy workers | {_gain('loader', int(sys.argv[1]))} |", flush=True)
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as neighbour:
        try:
            print(f"| mobile, beside a busy process | {_gain('mobile', int(sys.argv[1]))} |")
        finally:
            neighbour.kill()
