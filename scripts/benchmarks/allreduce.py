"""--shm-allreduce against gloo, between two ranks: whole training steps, then single all-reduces."""

import subprocess

from benchmarks.harness import CPULAUNCH, WORKLOADS, Options, Variant, interleave, print_ratios


def run(options: Options) -> None:
    gloo = (*CPULAUNCH, "--profile", "none", "--ddp", "2")
    shared = (*gloo, "--shm-allreduce")
    results = interleave("allreduce", {"gloo": Variant(gloo), "--shm-allreduce": Variant(shared)}, options)
    print_ratios("Throughput, as a ratio to --ddp 2 over gloo", results, "gloo")
    print("\n| all-reduce of | gloo | shared memory | ratio |\n|---|---|---|---|", flush=True)
    subprocess.run([*shared, "--no-tag", WORKLOADS / "all_reduce.py", "--seconds", str(options.seconds)], check=True)
