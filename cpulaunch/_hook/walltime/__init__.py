"""Lets a script meet the end of its walltime with a whole checkpoint.

Config: `warning` (a signal number), `stop_signals` (all that end a job), `time_to_save` (seconds),
and optionally `world_file`, where the first rank notes the number of ranks.
"""

from __future__ import annotations

import contextlib
import os

from ..safety import is_main
from . import lightning, saves, workers
from .gate import Gate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

active_gate: Gate | None = None  # cpulaunch.should_stop() looks here


def install(config: dict[str, Any]) -> None:
    global active_gate
    workers.protect(config["stop_signals"])
    # A helper process keeps its default signals, so that Pool.terminate() stays instant.
    if is_main():
        active_gate = Gate(config["warning"], config["stop_signals"], config["time_to_save"])
        active_gate.close()
        lightning.take_over_requeue(active_gate)
    saves.guard_torch_save(active_gate)
    if is_main() and os.environ.get("RANK") == "0" and "world_file" in config:
        with contextlib.suppress(OSError), open(config["world_file"], "w") as file:
            file.write(os.environ.get("WORLD_SIZE", ""))
