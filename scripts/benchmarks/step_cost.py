"""Prints what a trial's step timing adds to `mlp`, the workload with the shortest step.

Fresh launches differ by far more than 1%, so one process switches the timing on and off between short
blocks of steps.
"""

import random
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch

from cpulaunch._hook.core import steps
from cpulaunch._hook.trial import progress as trial

STEPS_PER_BLOCK = 4


def main(seconds):
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "workloads"))
    model, inputs, target = import_module("train").mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    untimed = (torch.autograd.backward, dict(hooks))

    def block(backward, step_hooks):
        torch.autograd.backward = backward
        hooks.clear()
        hooks.update(step_hooks)
        began = time.perf_counter()
        for _ in range(STEPS_PER_BLOCK):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(*inputs), target).backward()
            optimizer.step()
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "out").mkdir()
        trial.install({"folder": folder, "measure": "steps", "warmup": 3})
        timed = (torch.autograd.backward, dict(hooks))
        while steps.progress.steps <= trial.LOSSES_KEPT:
            block(*timed)
        costs, plain, shuffler, end = [], [], random.Random(0), time.monotonic() + seconds
        while time.monotonic() < end:
            taken = {on: block(*(timed if on else untimed)) for on in shuffler.sample([True, False], 2)}
            costs.append(taken[True] / taken[False] - 1)
            plain.append(taken[False] / STEPS_PER_BLOCK)
        assert steps.progress.steps >= len(costs) * STEPS_PER_BLOCK, "the timed blocks were not timed"
    costs.sort()
    middle, reach = len(costs) // 2, round(0.98 * len(costs) ** 0.5)  # A median's 95% interval, by ranks.
    bounds = f"low={costs[max(0, middle - reach)]} high={costs[min(len(costs) - 1, middle + reach)]}"
    print(f"RESULT cost={costs[middle]} {bounds} pairs={len(costs)} step={statistics.median(plain)}")


if __name__ == "__main__":
    main(float(sys.argv[1]))
