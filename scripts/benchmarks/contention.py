"""A busy machine: throughput beside one process that never sleeps, against plain python."""

import subprocess

from benchmarks.harness import CPULAUNCH, PYTHON, Options, Variant, interleave, print_ratios
from benchmarks.peers import run_cpu

DEFAULT_MODELS = ("digits", "mnist")


def run(options: Options) -> None:
    launcher = Variant((*CPULAUNCH, "--profile", "none"))
    variants = {"python": Variant(PYTHON), "run_cpu": run_cpu(options.folder), "cpulaunch": launcher}
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as neighbour:
        try:
            results = interleave("contention", variants, options)
        finally:
            neighbour.kill()
    print_ratios("Throughput beside a busy process, as a ratio to plain python", results, "python")
