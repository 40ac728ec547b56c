"""Runs a training script, and makes each of its steps SLOWDOWN percent longer.

    SLOWDOWN=5 python slowed.py SCRIPT [ARGS]

The delay is work, measured in CPU time, so that it holds on any machine and across the pauses of a race.
"""

import os
import runpy
import sys
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

SHARE = float(os.environ.get("SLOWDOWN", 0)) / 100
step_began = None


def delay(*_):
    global step_began
    now = time.thread_time()
    end = now + SHARE * (now - (step_began or now))
    while time.thread_time() < end:
        pass
    step_began = time.thread_time()


register_optimizer_step_post_hook(delay)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
