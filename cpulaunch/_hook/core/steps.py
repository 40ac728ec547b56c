"""What a step is: the events of a training loop, counted and timed once for all features.

torch is patched only while somebody listens. No event is sent while torch.compile traces.
"""

from __future__ import annotations

import os
import sys
from time import perf_counter

from . import torch_internals as internals
from .imports import after_import
from .patching import patch
from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Undo = Callable[[], None]


class Progress:
    """This process's totals, for the events that have a listener. They include the event being sent."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.steps = self.batches = self.backwards = 0
        self.waited = 0.0  # seconds, for batches
        self.time = 0.0  # perf_counter at the latest event


progress = Progress()
# The features that are still choosing a path by timing it. Until none is left, a trial is neither paused nor timed.
warming_up: set[str] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=progress.reset)


class _Event:
    def __init__(self, connect: Callable[[], list[Undo] | None]) -> None:
        """`connect` returns what takes its patches away, or None if they stay."""
        self.callbacks: tuple[Callable[..., None], ...] = ()
        self._connect = connect
        self._connected = False
        self._undo: list[Undo] | None = None

    def subscribe(self, callback: Callable[..., None]) -> Undo:
        safe = guarded(callback)
        self.callbacks += (safe,)
        if not self._connected:
            self._connected, self._undo = True, self._connect()

        def unsubscribe() -> None:
            self.callbacks = tuple(other for other in self.callbacks if other is not safe)
            while self._undo and not self.callbacks:
                self._connected = False
                self._undo.pop()()

        return unsubscribe


def _compiling_test() -> Callable[[], bool]:
    return getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", lambda: False)


def _listen_to_optimizers(torch: Any) -> None:
    is_compiling = _compiling_test()

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():  # tracing our callbacks would break the graph of a compiled step
            progress.steps += 1
            progress.time = perf_counter()
            for callback in _steps.callbacks:
                callback(optimizer)

    # It is never removed: torch is walking its hooks when a listener leaves.
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)


def _timed_next(inner: Any) -> Any:
    def __next__(iterator: Any) -> Any:
        started = perf_counter()
        batch = inner(iterator)
        progress.time = perf_counter()
        waited = progress.time - started
        progress.batches += 1
        progress.waited += waited
        for callback in _batches.callbacks:
            callback(iterator, batch, waited)
        return batch

    return __next__


def _counted_backward(inner: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        if not _compiling_test()():
            _send_backward(args[0] if args else kwargs.get("tensors", kwargs.get("outputs")))
        return inner(*args, **kwargs)

    return backward


@guarded
def _send_backward(roots: Any) -> None:
    root = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
    # Activation checkpointing runs backward passes inside the script's.
    if internals.is_placeholder(root) or internals.resolve(internals.CURRENT_BACKWARD)() != -1:
        return
    readable = hasattr(root, "numel") and root.numel() == 1 and not internals.resolve(internals.IN_FUNCTORCH)()
    progress.backwards += 1
    progress.time = perf_counter()
    for callback in _backwards.callbacks:
        callback(root if readable else None)


def _announced_worker(inner: Any) -> Any:
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        code = getattr(inner, "__wrapped__", inner).__code__
        named = {**dict(zip(code.co_varnames[: code.co_argcount], args)), **kwargs}
        for callback in _workers.callbacks:
            callback(named.get("worker_id", 0), named.get("num_workers", 1))
        return inner(*args, **kwargs)

    return worker_loop


def _announced_model(inner: Any) -> Any:
    def register_parameter(*args: Any, **kwargs: Any) -> Any:
        for callback in _models.callbacks:
            callback()
        return inner(*args, **kwargs)

    return register_parameter


_models = _Event(lambda: [patch("steps", "torch.nn.modules.module:Module.register_parameter", _announced_model)])
_steps = _Event(lambda: after_import("torch", _listen_to_optimizers))
_batches = _Event(lambda: [patch("steps", internals.NEXT_BATCH, _timed_next)])
_backwards = _Event(
    lambda: [patch("steps", f"torch.autograd:{name}", _counted_backward) for name in ("backward", "grad")]
)
_workers = _Event(lambda: [patch("steps", internals.WORKER_LOOP, _announced_worker)])


def on_first_model(callback: Callable[[], None]) -> None:
    """`callback()` once, as the first module with weights is built."""

    def once() -> None:
        unsubscribe()
        callback()

    unsubscribe = _models.subscribe(once)


def on_step(callback: Callable[[Any], None]) -> Undo:
    """`callback(optimizer)` after each optimizer step. Like the others, it returns what unsubscribes."""
    return _steps.subscribe(callback)


def on_batch(callback: Callable[[Any, Any, float], None]) -> Undo:
    """`callback(iterator, batch, seconds_waited)` for each batch of any DataLoader."""
    return _batches.subscribe(callback)


def on_backward(callback: Callable[[Any], None]) -> Undo:
    """`callback(loss)` before each `backward` or `autograd.grad`. `loss` is None unless it is one number."""
    return _backwards.subscribe(callback)


def on_worker_start(callback: Callable[[int, int], None]) -> Undo:
    """`callback(worker_id, num_workers)` in each new DataLoader worker, before its first sample."""
    return _workers.subscribe(callback)
