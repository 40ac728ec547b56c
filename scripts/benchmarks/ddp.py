"""Two ranks: throughput against torchrun."""

from benchmarks.harness import CPULAUNCH, Options, Variant, interleave, print_ratios
from benchmarks.peers import TORCHRUN


def run(options: Options) -> None:
    launcher = (*CPULAUNCH, "--profile", "none", "--ddp", "2")
    variants = {"torchrun": Variant((*TORCHRUN, "2")), "cpulaunch --ddp 2": Variant(launcher)}
    if "fast" in options.only or not options.only:
        variants["--ddp 2 --fast"] = Variant((*launcher, "--fast"))
    print_ratios("Throughput, as a ratio to torchrun", interleave("ddp", variants, options), "torchrun")
