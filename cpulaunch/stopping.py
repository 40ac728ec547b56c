"""For scripts that run with `--requeue`. Under plain python, and without that flag, both do nothing.

This module runs in the script's Python, which may have nothing of ours but these files.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from cpulaunch._hook.core.safety import say

__all__ = ["done", "should_stop"]

DONE_FILE = "CPULAUNCH_DONE_FILE"


def should_stop() -> bool:
    """Whether the job's time is nearly up: save and exit when it is.

    In a process group this is a collective. Call it on every rank at the same step, and all get one answer.
    """
    handlers = getattr(sys.modules.get("_cpulaunch_hook.walltime"), "active_gate", None)
    if handlers is None:
        return False
    stop = bool(handlers.stop_requested)
    torch: Any = sys.modules.get("torch")
    if torch is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return stop
    votes = torch.tensor([int(stop)], device="cpu")
    torch.distributed.all_reduce(votes)
    return bool(votes.item())


def done() -> None:
    """Declare the training finished, so that the job is not requeued even if a warning has come."""
    if path := os.environ.get(DONE_FILE):
        try:
            open(path, "a").close()
        except OSError as error:
            say(f"done() cannot write {path} ({error.strerror}), so the job may be requeued once more")
