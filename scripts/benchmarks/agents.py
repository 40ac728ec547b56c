"""stable-baselines3's agents from end to end, against plain python on one thread. Each round has a seed of its own."""

from __future__ import annotations

import statistics

from benchmarks.harness import CPULAUNCH, PYTHON, WORKLOADS, Options, Result, Variant, chosen, run_once

STEPS = {"ppo": 16384, "sac": 5000}  # of the environment: enough to learn most of the task
BASELINE = "python, one thread"
VARIANTS = {"--fast": Variant((*CPULAUNCH, "--fast")), "python": Variant(PYTHON)}


def run(options: Options) -> None:
    variants = {BASELINE: Variant(PYTHON, {"OMP_NUM_THREADS": "1"}), **chosen(VARIANTS, options)}
    print(f"\n| | | steps a second | ÷ {BASELINE} | reward, by seed |\n|---|---|---|---|---|")
    for agent, steps in STEPS.items():
        runs: dict[str, list[Result]] = {name: [] for name in variants}
        for seed in range(options.rounds):
            for name, (command, env) in list(variants.items())[:: 1 if seed % 2 else -1]:
                runs[name].append(run_once([*command, str(WORKLOADS / "agents.py"), agent, str(steps), str(seed)], env))
        speeds = {name: statistics.median(each["steps_per_s"] for each in runs[name]) for name in runs}
        for name, speed in speeds.items():
            rewards = ", ".join(f"{each['reward']:.0f}" for each in runs[name])
            print(f"| {agent} | {name} | {speed:.0f} | {speed / speeds[BASELINE]:.2f} | {rewards} |", flush=True)
