"""Under Slurm, Lightning saves on USR1 and calls `scontrol requeue`. It keeps the save; we do the requeue."""

from __future__ import annotations

from ..imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .gate import Gate

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def take_over_requeue(gate: Gate) -> None:
    def patch(connector: Any) -> None:
        original = connector.call

        def call(command: Any, *args: Any, **kwargs: Any) -> Any:
            if list(command[:2]) != ["scontrol", "requeue"]:
                return original(command, *args, **kwargs)
            gate.end_after_handler()
            return 0

        connector.call = call

    for package in _PACKAGES:
        after_import(package + ".trainer.connectors.signal_connector", patch)
