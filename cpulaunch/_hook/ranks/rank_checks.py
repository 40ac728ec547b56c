"""Catches DDP jobs whose ranks train alone, or all read the same data. Its patches go once it has decided."""

from __future__ import annotations

import os
import sys

from .. import EXIT_SOLO
from ..core import torch_internals as internals
from ..core.patching import patch
from ..core.safety import guarded, is_main, say
from ..core.steps import on_backward, on_batch, on_step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A script that gets this far without training is inference, and is left alone.
_MAX_BATCHES, _MAX_EPOCHS, _MAX_BACKWARDS = 1000, 16, 1024
_WATCHED_WEIGHTS, _MAX_NODES = 8, 2000
_SILENT_STEPS = 8
_WITHOUT_EDITS = "Or leave the script as it is, and use --split in place of --ddp"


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


def _leaves(loss: Any) -> list[Any]:
    """The tensors that get gradients from the loss, nearest first; the Parameters alone if there are any."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    known = set(nodes)
    for node in nodes:
        if len(nodes) < _MAX_NODES:
            new = {before: None for before, _ in node.next_functions if before is not None and before not in known}
            known.update(new)
            nodes.extend(new)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    return [leaf for leaf in leaves if _is_parameter(leaf)] or leaves


def _is_parameter(thing: object) -> bool:
    return issubclass(type(thing), sys.modules["torch"].nn.Parameter)


def _advice() -> str:
    """For the framework that is running the step."""
    import traceback

    running = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None)}
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    nodes = int(os.environ["WORLD_SIZE"]) // ranks
    if running & {"lightning", "pytorch_lightning", "lightning_fabric"}:
        sizes = f"devices={ranks}" + (f", num_nodes={nodes}" if nodes > 1 else "")
        return f"Give Lightning's Trainer or Fabric accelerator='cpu', strategy='ddp', {sizes}"
    if running & {"transformers", "accelerate"}:
        return "Pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator"
    if "horovod" in sys.modules or "mpi4py" in sys.modules:
        return "If Horovod or mpi4py exchanges the gradients, pass --allow-solo-ranks"
    return (
        "Call torch.distributed.init_process_group('gloo') and wrap the model in DistributedDataParallel "
        "(or use --instances for independent copies, or --allow-solo-ranks if the ranks cooperate in another way)"
    )


def _undo_all(patches: list[Callable[[], None]]) -> None:
    while patches:
        patches.pop()()


def _before(action: Callable[[], None]) -> Callable[[Any], Any]:
    def wrap(inner: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            safely()
            return inner(*args, **kwargs)

        return call

    safely = guarded(action)
    return wrap


class _SoloCheck:
    """Training is an optimizer step, or a change in weights that got gradients. Gradients alone are not."""

    def __init__(self) -> None:
        self.backwards = 0
        self.weights: list[tuple[Any, int]] = []  # weak references, and digests
        # A script may leave its group again, and train on alone on purpose.
        self.patches = [
            patch("rank_checks", internals.NEW_PROCESS_GROUP, _before(self.end)),
            patch("rank_checks", "torch.distributed.rpc:init_rpc", _before(self.end), optional=True),
            on_step(self.stepped),
            on_backward(self.backward),
        ]

    def end(self) -> None:
        self.weights.clear()
        _undo_all(self.patches)

    def stepped(self, optimizer: Any) -> None:
        self.stop_rank("stepped an optimizer")

    def backward(self, loss: Any) -> None:
        import weakref

        self.backwards += 1
        if self.backwards == 1:
            self.patches += [
                patch("rank_checks", "torch.serialization:save", _before(self.compare_weights)),
                patch("rank_checks", "torch.nn.modules.module:Module.load_state_dict", _before(self.weights.clear)),
            ]
        if self.backwards > _MAX_BACKWARDS:
            self.end()
        # Ever more rarely: gradients may be accumulated over many passes, or only be read.
        elif loss is not None and (self.backwards < 8 or self.backwards & (self.backwards - 1) == 0):
            self.compare_weights()
            newest = [(weakref.ref(leaf), _digest(leaf)) for leaf in _leaves(loss)[:_WATCHED_WEIGHTS]]
            self.weights[:] = newest + self.weights[:_WATCHED_WEIGHTS]  # two models may take turns

    def compare_weights(self) -> None:
        import gc

        changed = [weight() for weight, digest in self.weights if weight() is not None and _digest(weight()) != digest]
        # Beside a frozen model, a plain tensor is an input that is being optimized, as in an adversarial test.
        if any(map(_is_parameter, changed)) or (changed and not any(map(_is_parameter, gc.get_objects()))):
            self.stop_rank("updated its weights")

    def stop_rank(self, action: str) -> None:
        self.end()
        if not sys.modules["torch"].distributed.is_initialized():
            say(
                f"rank {os.environ['RANK']} {action} without joining a process group, so each rank would train alone "
                f"and overwrite the same checkpoint. {_advice()}. {_WITHOUT_EDITS}"
            )
            os._exit(EXIT_SOLO)  # no handler of the script may save a checkpoint


class _ExchangeCheck:
    """Many scripts join a group anywhere, but use DDP only on a GPU. It only warns, as local SGD looks the same."""

    def __init__(self) -> None:
        self.steps = 0
        self.calls: int | None = None
        self.end = on_step(self.stepped)

    def stepped(self, optimizer: Any) -> None:
        shared = sys.modules.get(__name__.rsplit(".", 2)[0] + ".collectives.all_reduce")
        calls, self.steps = internals.gloo_calls(), self.steps + 1
        if calls is None or (shared and shared.was_used()) or self.calls not in (None, calls):
            self.end()
        elif self.steps > _SILENT_STEPS:
            self.end()
            say(
                f"rank 0 took {_SILENT_STEPS} steps without exchanging anything, so each rank may be training alone. "
                "Wrap the model in DistributedDataParallel, also where there is no GPU (or use --allow-solo-ranks "
                f"if the ranks exchange later). {_WITHOUT_EDITS}"
            )
        self.calls = calls


class _BatchCheck:
    def __init__(self) -> None:
        self.first_batch = self.batches = self.epochs = 0
        self.patches = [on_batch(self.read), on_step(self.compare), on_backward(self.compare)]

    def read(self, iterator: Any, batch: Any, waited: float) -> None:
        self.batches += 1
        # The last loader to start before training is the training's; earlier ones may be a validation's.
        if internals.LoaderState(iterator).batches_given == 1:
            self.first_batch, self.epochs = _digest(batch), self.epochs + 1
        if self.batches >= _MAX_BATCHES or self.epochs >= _MAX_EPOCHS:
            _undo_all(self.patches)

    def compare(self, cause: object) -> None:
        """Counts through the store, which never waits for another rank. The last to arrive speaks."""
        _undo_all(self.patches)
        distributed = sys.modules["torch"].distributed
        if self.first_batch and distributed.is_initialized():
            key = f"cpulaunch/first-batch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{self.first_batch}"
            if internals.resolve(internals.DEFAULT_STORE)().add(key, 1) == distributed.get_world_size():
                say("all ranks read the same first batch, and may all read the same data; use a DistributedSampler")


def install(config: dict[str, Any]) -> None:
    if is_main() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _BatchCheck()
        if not config["solo"]:
            _SoloCheck()
        if not config["solo"] and os.environ.get("RANK") == "0":
            _ExchangeCheck()
