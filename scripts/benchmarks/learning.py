"""Whether --int16 learns as fp32 does, on Python's help texts, and how far its gradients are from fp32's."""

import subprocess

from benchmarks.harness import CPULAUNCH, WORKLOADS, Options

DEFAULT_MODELS = ("gpt", "distilbert", "smollm")


def run(options: Options) -> None:
    for model in options.models:
        subprocess.run([*CPULAUNCH, "--fast", "--int16", str(WORKLOADS / "learning.py"), model], check=True)
