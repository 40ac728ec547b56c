"""Races launchers in turns, and prints ratios paired within each round."""

from __future__ import annotations

import json
import os
import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cpulaunch.trials.measurement import OK
from cpulaunch.trials.turns import race

WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
MODELS = ("resnet", "mobile", "transformer", "mlp", "recsys", "loader")
PUBLISHED = ("bert", "gpt", "convnext", "digits", "gru", "tabular")
EVERYDAY = ("ppo", "pinn", "mnist", "resnet18", "efficientnet", "lora")
CONVOLUTIONAL = ("mobilenet", "unet", "scans", "signals")
PRETRAINED = ("distilbert", "timm")
SCRIPTS = {
    **dict.fromkeys(MODELS, "train.py"),
    **dict.fromkeys(PUBLISHED, "published.py"),
    **dict.fromkeys(EVERYDAY, "everyday.py"),
    **dict.fromkeys(CONVOLUTIONAL, "convolutional.py"),
    **dict.fromkeys(PRETRAINED, "pretrained.py"),
}
FOREVER = ("--seconds", "86400")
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
    return [str(WORKLOADS / SCRIPTS[model]), model]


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


def chosen(variants: Mapping[str, Variant], options: Options) -> dict[str, Variant]:
    """Those that --only names, or all without it."""
    known = {name.lstrip("-"): name for name in variants}
    if unknown := set(options.only) - set(known):
        raise SystemExit(f"--only: this suite has no {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    return {name: variants[name] for short, name in known.items() if not options.only or short in options.only}


def interleave(name: str, variants: Mapping[str, Variant], options: Options) -> Results:
    """Each round races fresh processes of all variants on each model. Raw results are saved as they come."""
    results: Results = {model: {variant: [] for variant in variants} for model in options.models}
    for number in range(options.rounds):
        for model in options.models:
            print(f"round {number + 1} of {options.rounds}: {model}", file=sys.stderr, flush=True)
            commands = {label: _command(variant, model) for label, variant in variants.items()}
            for label, seen in race(commands, options.seconds)[0].items():
                if seen.status != OK:
                    raise SystemExit(f"{label} on {model}: {seen.status}, {seen.detail}\n{seen.traceback}")
                # Not `peak_bytes`, which would count the torch in a peer's launcher against it.
                megabytes = seen.traits["rank_bytes"] / 2**20
                results[model][label].append({"samples_per_s": seen.value, "peak_rss_mb": megabytes})
            (options.folder / f"{name}.json").write_text(json.dumps(results))
    return results


def _command(variant: Variant, model: str) -> list[str]:
    variables = (f"{name}={value}" for name, value in variant.env.items())
    launcher = (word.replace("{model}", model) for word in variant.command)
    return ["env", *variables, *launcher, *workload(model), *FOREVER]


def ratios(runs: Mapping[str, list[Result]], variant: str, baseline: str, key: str = "samples_per_s") -> list[float]:
    return [ours[key] / theirs[key] for ours, theirs in zip(runs[variant], runs[baseline])]


def ratio(runs: Mapping[str, list[Result]], variant: str, baseline: str, key: str = "samples_per_s") -> float:
    return statistics.median(ratios(runs, variant, baseline, key))


def print_ratios(title: str, results: Results, baseline: str, key: str = "samples_per_s") -> None:
    """A Markdown table: the median ratio of each variant to the baseline, and how far the rounds' means lie apart."""
    print(f"\n{title}\n\n| | {' | '.join(results)} | geometric mean | by round |\n|{'---|' * (len(results) + 3)}")
    for variant in next(iter(results.values())):
        if variant != baseline:
            found = [ratios(runs, variant, baseline, key) for runs in results.values()]
            medians = [statistics.median(rounds) for rounds in found]
            means = [statistics.geometric_mean(models) for models in zip(*found)]
            cells = " | ".join(f"{value:.2f}" for value in medians)
            overall = f"**{statistics.geometric_mean(medians):.2f}** | {min(means):.2f} to {max(means):.2f}"
            print(f"| {variant} | {cells} | {overall} |", flush=True)
