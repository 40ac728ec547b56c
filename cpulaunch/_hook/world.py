"""Catches DDP jobs whose ranks do not really work together."""

from __future__ import annotations

import os
import sys

from .events import on_batch, on_step
from .imports import after_import
from .safety import is_main, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

EXIT_SOLO = 78  # EX_CONFIG


def _digest(batch: Any, total: int = 0) -> int:
    """Of the batch's tensors, strings and numbers. 0 if it has none."""
    import zlib

    if hasattr(batch, "values") and hasattr(batch, "keys"):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)):
        for part in batch[:256]:
            total = _digest(part, total)
    elif isinstance(batch, (str, int, float)):
        total = zlib.crc32(repr(batch).encode(), total)
    elif isinstance(batch, sys.modules["torch"].Tensor) and not batch.is_sparse and not batch.is_nested:
        flat = batch.detach().reshape(-1)
        total = zlib.crc32(repr(flat[:: len(flat) // 1021 + 1].tolist()).encode(), total)
    return total


class _Checks:
    def __init__(self, solo_allowed: bool) -> None:
        self.solo_allowed = solo_allowed
        self.joined = False
        self.batch = 0
        self.stop_batches = on_batch(self.read)
        self.stop_steps = on_step(self.stepped)

    def note_joining(self, c10d: Any) -> None:
        """A script may leave its group again, and train on alone on purpose."""
        original = c10d._new_process_group_helper

        def joining(*args: Any, **kwargs: Any) -> Any:
            self.joined = True
            return original(*args, **kwargs)

        c10d._new_process_group_helper = joining

    def read(self, iterator: Any, batch: Any, waited: float) -> None:
        # The last one before the first step is the training's; earlier ones may be a validation's.
        self.batch = _digest(batch)

    def stepped(self, optimizer: Any) -> None:
        distributed = sys.modules["torch.distributed"]
        self.stop_batches()
        self.stop_steps()
        if not (self.joined or distributed.is_initialized() or self.solo_allowed):
            say(
                f"rank {os.environ['RANK']} stepped an optimizer without joining a process group, so each rank would "
                "train alone and overwrite the same checkpoint. Call torch.distributed.init_process_group('gloo') "
                "and wrap the model in DistributedDataParallel; or use --instances for independent copies, "
                "or --allow-solo-ranks with Horovod or mpi4py"
            )
            os._exit(EXIT_SOLO)  # no handler of the script may save a checkpoint
        if self.batch and distributed.is_initialized():
            self.compare_batches(distributed)

    def compare_batches(self, distributed: Any) -> None:
        """Counts through the store, which never waits for another rank. The last to arrive speaks."""
        store = distributed.distributed_c10d._get_default_store()
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        if store.add(f"cpulaunch/first-batch/{restart}/{self.batch}", 1) == distributed.get_world_size():
            say("all ranks read the same first batch, and may all read the same data; use a DistributedSampler")


def install(config: dict[str, Any]) -> None:
    if is_main() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        after_import("torch.distributed.distributed_c10d", _Checks(config["solo"]).note_joining)
