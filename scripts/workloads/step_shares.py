"""Runs a training script, and prints which shares of its steps are serial, and are matrix products.

    cpulaunch --threads 2 --spin 0 [FLAGS] step_shares.py SECONDS SCRIPT [ARGS]

Idle threads sleep, so what the main thread computes beyond the other one is serial. Waking a thread counts as serial
too. torch's profiler then takes a few more steps apart.
"""

import re
import runpy
import sys
import time

from torch.autograd.profiler import profile
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP_STEPS, FEWEST_STEPS = 3, 3
# By the names of torch's operators, and of the autograd functions of --fast.
KINDS = {"products": r"mm_?$|[cC]onv|Winograd|Depthwise", "fused": r"[aA]ttention|rnn_layer|^_Layer"}


def steps_for(seconds):
    end, count = time.perf_counter() + seconds, 0
    while count < FEWEST_STEPS or time.perf_counter() < end:
        count += 1
        yield


def measure(seconds):
    """Resumed at the end of each step."""
    yield from range(WARMUP_STEPS - 1)
    main, total = time.thread_time(), time.process_time()
    yield from steps_for(seconds)
    main, total = time.thread_time() - main, time.process_time() - total
    shares = {"serial": max(0, 2 * main - total) / total}
    with profile() as profiler:
        start = time.perf_counter()
        yield from steps_for(0)
        microseconds = 1e6 * (time.perf_counter() - start)
    for kind, names in KINDS.items():
        events = [event for event in profiler.function_events if re.search(names, event.name)]
        shares[kind] = sum(event.self_cpu_time_total for event in events) / microseconds
    print("RESULT", *(f"{kind}={share:.4f}" for kind, share in shares.items()), flush=True)
    sys.exit()


if __name__ == "__main__":
    measurement, sys.argv = measure(float(sys.argv[1])), sys.argv[2:]

    def after_step(*_):
        next(measurement)

    register_optimizer_step_post_hook(after_step)
    runpy.run_path(sys.argv[0], run_name="__main__")
