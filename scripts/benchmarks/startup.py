"""What launching costs: the time to a script's first line, the supervisor's size, and planning."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import CPULAUNCH, PYTHON, Options, Variant
from benchmarks.peers import TORCHRUN, run_cpu

_IDLE_SECONDS = 5


def _time_to_start(variant: Variant, script: Path) -> float:
    """Until the last process runs its first line."""
    started = time.time()
    done = subprocess.run(
        [*variant.command, script], env={**os.environ, **variant.env}, capture_output=True, check=True
    )
    return max(map(float, re.findall(rb"at (\d+\.\d{6})", done.stdout))) - started


def _supervisor(command: tuple[str, ...], script: Path) -> tuple[float, float]:
    """The summed RSS in MB of all that is not a rank, and its share of a CPU while the ranks sleep."""
    with psutil.Popen([*command, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as launcher:
        ranks = {int(launcher.stdout.readline().split()[-1]) for _ in range(2)}
        own = [launcher, *(child for child in launcher.children(recursive=True) if child.pid not in ranks)]
        before = sum(sum(process.cpu_times()[:2]) for process in own)
        time.sleep(_IDLE_SECONDS)
        busy = sum(sum(process.cpu_times()[:2]) for process in own) - before
        return sum(process.memory_info().rss for process in own) / 1e6, busy / _IDLE_SECONDS


def _seconds(*words: str) -> float:
    started = time.perf_counter()
    subprocess.run([*CPULAUNCH[:-1], *words], check=True, capture_output=True)
    return time.perf_counter() - started


def run(options: Options) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from tests.machines import sysroot

    variants = {
        "python": Variant(PYTHON),
        "cpulaunch": Variant(CPULAUNCH),
        "run_cpu": run_cpu(options.folder),
        "cpulaunch --ddp 2": Variant((*CPULAUNCH, "--ddp", "2")),
        "torchrun, 2 ranks": Variant((*TORCHRUN, "2")),
    }
    with tempfile.TemporaryDirectory() as folder:
        first, sleeper = Path(folder, "first.py"), Path(folder, "sleeper.py")
        first.write_text("import time; print(f'at {time.time():.6f}')")
        sleeper.write_text(f"import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep({_IDLE_SECONDS + 1})")
        rounds = [[_time_to_start(variant, first) for variant in variants.values()] for _ in range(2 * options.rounds)]
        print("\n| | to the script's first line |\n|---|---|")
        for name, seconds in zip(variants, zip(*rounds)):
            print(f"| {name} | {1000 * statistics.median(seconds):.0f} ms |")
        print()
        for name in list(variants)[-2:]:
            megabytes, load = _supervisor(tuple(variants[name].command), sleeper)
            print(f"{name} supervises with {megabytes:.0f} MB and {load:.1%} of a CPU")
        print(f"64 ranks start and end in {_seconds('--ddp', '64', str(first)):.1f} s")
        root = str(sysroot(Path(folder, "machine"), sockets=16, cores=128, threads=2, nodes=4, l3s=16))
        print(f"Planning 4,096 CPUs takes {_seconds('plan', '--json', '--ddp', 'l3', '--sysroot', root):.2f} s")
