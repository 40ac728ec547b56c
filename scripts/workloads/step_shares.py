"""Runs a training script, and prints the serial share of its steps, and how near they come to the limit.

    cpulaunch --threads 2 --spin 0 [FLAGS] step_shares.py SECONDS SCRIPT [ARGS]

Idle threads sleep, so what the main thread computes beyond the other one is serial. Waking a thread counts as serial
too. The limit is the speed of one large matrix product. Against it stand the multiplications that the textbook method
needs for the convolutions and linear layers, so Winograd's method can pass 100%, and attention counts for nothing.
"""

import runpy
import sys
import time

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP_STEPS, FEWEST_STEPS = 3, 3
SIDE = 1536


def steps_for(seconds):
    end, count = time.perf_counter() + seconds, 0
    while count < FEWEST_STEPS or time.perf_counter() < end:
        count += 1
        yield


def multiplications(layer, inputs, output):
    """Of the forward pass, and of each gradient that is wanted."""
    if not isinstance(layer, (nn.Linear, nn.modules.conv._ConvNd)):
        return 0
    positions = (inputs[0] if getattr(layer, "transposed", False) else output).numel()
    return positions * layer.weight[0].numel() * (1 + inputs[0].requires_grad + layer.weight.requires_grad)


def measure(seconds):
    """Resumed at the end of each step."""
    yield from range(WARMUP_STEPS - 1)
    square, times, steps = torch.randn(SIDE, SIDE), [], 0
    main, total, start = time.thread_time(), time.process_time(), time.perf_counter()
    for _ in steps_for(seconds):
        steps += 1
        yield
    main, total, step = time.thread_time() - main, time.process_time() - total, (time.perf_counter() - start) / steps
    for _ in range(5):
        start = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - start)
    counts = []
    with nn.modules.module.register_module_forward_hook(lambda *call: counts.append(multiplications(*call))):
        yield
    shares = {"serial": max(0, 2 * main - total) / total, "limit": sum(counts) / step / (SIDE**3 / sorted(times)[2])}
    print("RESULT", *(f"{kind}={share:.4f}" for kind, share in shares.items()), flush=True)
    sys.exit()


if __name__ == "__main__":
    measurement, sys.argv = measure(float(sys.argv[1])), sys.argv[2:]

    def after_step(*_):
        next(measurement)

    register_optimizer_step_post_hook(after_step)
    runpy.run_path(sys.argv[0], run_name="__main__")
