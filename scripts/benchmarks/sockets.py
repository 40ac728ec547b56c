"""The ways to use a node with several sockets: all as one, one alone, --split, and a DDP rank on each."""

import json
import subprocess

from benchmarks.harness import CPULAUNCH, PYTHON, Options, Variant, chosen, interleave, print_ratios


def run(options: Options) -> None:
    launcher = (*CPULAUNCH, "--profile", "none")
    topology = subprocess.run([*CPULAUNCH[:3], "topo", "--json"], capture_output=True, check=True).stdout
    sockets = json.loads(topology)["sockets"]
    first, ranks = "--cpus=" + ",".join(map(str, sockets[0])), "socket"  # a grant may lack socket 0
    if len(sockets) == 1:
        print("This job has one socket, so --split and --ddp take its halves, and the figures say nothing of sockets.")
        ranks = "2"
    variants = {
        "cpulaunch": Variant(launcher),
        "--sockets 0": Variant((*launcher, first)),
        "--split": Variant((*launcher, "--split=socket")),
        "--ddp": Variant((*launcher, f"--ddp={ranks}")),
    }
    results = interleave("sockets", {"python": Variant(PYTHON), **chosen(variants, options)}, options)
    print_ratios("Samples a second, as a ratio to plain python", results, "python")
    print_ratios("Peak RSS, as a ratio to plain python", results, "python", "peak_rss_mb")
