"""Interleaved fresh runs, and ratios paired within each round."""

from __future__ import annotations

import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
MODELS = ("resnet", "mobile", "transformer", "mlp", "recsys", "loader")
REAL_MODELS = ("distilbert", "timm")
PYTHON = (sys.executable,)
CPULAUNCH = (sys.executable, "-m", "cpulaunch", "--quiet")
_RUN_SECONDS = 300


class Options(NamedTuple):
    rounds: int
    seconds: float  # timed in each run
    models: tuple[str, ...]
    only: tuple[str, ...]  # variants; empty for all
    budget: str  # of each `tune`
    folder: Path  # for raw results and profiles


class Variant(NamedTuple):
    """A launcher. `{model}` in a word stands for the workload's name."""

    command: Sequence[str]
    env: Mapping[str, str] = {}


Result = dict[str, float]
Results = dict[str, dict[str, list[Result]]]  # model, variant, round


def workload(model: str) -> list[str]:
    return [str(WORKLOADS / ("real_models.py" if model in REAL_MODELS else "train.py")), model]


def run_once(command: Sequence[str], env: Mapping[str, str] | None = None) -> Result:
    """The numbers of the `RESULT name=value ...` line that a workload prints."""
    with subprocess.Popen(
        command,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=_RUN_SECONDS)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    line = re.search(r"RESULT (.*)", output)
    if not line:
        raise SystemExit(f"no result from {' '.join(command)}:\n{output[-2000:]}")
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", line[1])}


def interleave(name: str, variants: Mapping[str, Variant], options: Options) -> Results:
    """Each round runs every variant once on each model, in a new order. Raw results are saved as they come."""
    shuffler = random.Random(0)
    results: Results = {model: {variant: [] for variant in variants} for model in options.models}
    for number in range(options.rounds):
        for model in options.models:
            print(f"round {number + 1} of {options.rounds}: {model}", file=sys.stderr, flush=True)
            for variant in shuffler.sample(list(variants), len(variants)):
                command = [word.replace("{model}", model) for word in variants[variant].command]
                command += [*workload(model), "--seconds", str(options.seconds)]
                results[model][variant].append(run_once(command, variants[variant].env))
                (options.folder / f"{name}.json").write_text(json.dumps(results))
    return results


def ratio(runs: Mapping[str, list[Result]], variant: str, baseline: str, key: str = "samples_per_s") -> float:
    return statistics.median(ours[key] / theirs[key] for ours, theirs in zip(runs[variant], runs[baseline]))


def print_ratios(title: str, results: Results, baseline: str, key: str = "samples_per_s") -> None:
    """A Markdown table: the median ratio of each variant to the baseline."""
    print(f"\n{title}\n\n| | {' | '.join(results)} | geometric mean |\n|{'---|' * (len(results) + 2)}")
    for variant in next(iter(results.values())):
        if variant != baseline:
            ratios = [ratio(runs, variant, baseline, key) for runs in results.values()]
            cells = " | ".join(f"{value:.2f}" for value in ratios)
            print(f"| {variant} | {cells} | **{statistics.geometric_mean(ratios):.2f}** |", flush=True)
