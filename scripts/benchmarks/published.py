"""Published and everyday models in one process: throughput and peak memory against run_cpu and plain python."""

from benchmarks.harness import (
    CPULAUNCH,
    EVERYDAY,
    PUBLISHED,
    PYTHON,
    Options,
    Variant,
    chosen,
    interleave,
    print_ratios,
)
from benchmarks.peers import run_cpu

DEFAULT_MODELS = PUBLISHED + EVERYDAY


def run(options: Options) -> None:
    launcher = (*CPULAUNCH, "--profile", "none")
    variants = {"python": Variant(PYTHON), "cpulaunch": Variant(launcher), "--fast": Variant((*launcher, "--fast"))}
    results = interleave("published", {"run_cpu": run_cpu(options.folder), **chosen(variants, options)}, options)
    print_ratios("Throughput, as a ratio to run_cpu", results, "run_cpu")
    if "python" in chosen(variants, options):
        print_ratios("Throughput, as a ratio to plain python", results, "python")
    print_ratios("Peak RSS, as a ratio to run_cpu", results, "run_cpu", "peak_rss_mb")
