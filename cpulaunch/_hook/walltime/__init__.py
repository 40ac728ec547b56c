"""Lets a script meet the end of its walltime with a whole checkpoint.

Config: `warning` (a signal number), `stop_signals` (all that end a job), `time_to_save` (seconds),
and optionally `world_file`, where the first rank notes the number of ranks.
"""

from __future__ import annotations

import contextlib
import os

from ..core.patching import patch
from ..core.safety import is_main, is_training
from ..core.steps import on_first_model
from .handlers import Handlers
from .saves import guard_torch_save
from .workers import protect_workers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# cpulaunch.should_stop() looks for this name, also that of an earlier release beside the script.
active_gate: Handlers | None = None


def install(config: dict[str, Any]) -> None:
    handlers = Handlers(config["warning"], config["stop_signals"], config["time_to_save"])

    def intercept() -> None:
        global active_gate
        active_gate = handlers
        handlers.intercept()

    protect_workers(config["stop_signals"])
    guard_torch_save(handlers.saving)
    _take_over_lightnings_requeue(handlers)
    # A helper process keeps its default signals, so that Pool.terminate() stays instant.
    if is_main():
        intercept()
    on_first_model(lambda: intercept() if is_training() else None)  # a worker of torch.multiprocessing.spawn
    if is_main() and os.environ.get("RANK") == "0" and "world_file" in config:
        with contextlib.suppress(OSError), open(config["world_file"], "w", encoding="utf-8") as file:
            file.write(os.environ.get("WORLD_SIZE", ""))


def _take_over_lightnings_requeue(handlers: Handlers) -> None:
    """Under Slurm, Lightning saves on USR1 and calls `scontrol requeue`. It keeps the save; we do the requeue."""

    def wrap(inner: Any) -> Any:
        def call(command: Any, *args: Any, **kwargs: Any) -> Any:
            if list(command[:2]) != ["scontrol", "requeue"] or not handlers.intercepting:
                return inner(command, *args, **kwargs)
            handlers.end_after_handler()
            return 0

        return call

    for package in ("lightning.pytorch", "pytorch_lightning"):
        patch("walltime", f"{package}.trainer.connectors.signal_connector:call", wrap)
