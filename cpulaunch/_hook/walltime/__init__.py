"""Lets a script meet the end of its walltime with a whole checkpoint.

Config: `warning` (a signal number), `stop_signals` (all that end a job) and `time_to_save` (seconds). Optionally
`world_file`, where the first rank notes the number of ranks; `work` (see work.py); and `chain` (see training.py).
"""

from __future__ import annotations

import contextlib
import os
from functools import partial
from importlib import import_module

from ..core.imports import after_import
from ..core.safety import is_main, is_training
from ..core.steps import on_first_model
from .handlers import Handlers
from .saves import guard_saves
from .work import Work
from .workers import protect_workers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# cpulaunch.should_stop() looks for this name, also that of an earlier release beside the script.
active_gate: Handlers | None = None
_FRAMEWORKS = {
    "transformers.trainer": ".transformers",
    "lightning.pytorch": ".lightning",
    "pytorch_lightning": ".lightning",
}


def install(config: dict[str, Any]) -> None:
    work = Work(config.get("work"))
    handlers = Handlers(config["warning"], config["stop_signals"], config["time_to_save"], work)

    def intercept() -> None:
        global active_gate
        active_gate = handlers
        handlers.intercept()

    def extend(ours: str, framework: Any) -> None:
        import_module(ours, __name__).install(framework, handlers, config["chain"])

    protect_workers(config["stop_signals"])
    guard_saves(handlers.saving)
    for theirs, ours in _FRAMEWORKS.items() if "chain" in config else ():
        after_import(theirs, partial(extend, ours))
    # A helper process keeps its default signals, so that Pool.terminate() stays instant.
    if is_main():
        intercept()
    on_first_model(lambda: intercept() if is_training() else None)  # a worker of torch.multiprocessing.spawn
    if is_main() and os.environ.get("RANK") == "0" and "world_file" in config:
        with contextlib.suppress(OSError), open(config["world_file"], "w", encoding="utf-8") as file:
            file.write(os.environ.get("WORLD_SIZE", ""))
