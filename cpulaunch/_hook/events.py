"""What the script's training does, for the features that need to know. torch is patched once for all."""

from __future__ import annotations

import time

from .imports import after_import
from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Unsubscribe = Callable[[], None]


class _Event:
    def __init__(self, module: str, connect: Callable[[Any], None]) -> None:
        self.callbacks: tuple[Callable[..., None], ...] = ()
        self._source: tuple[str, Callable[[Any], None]] | None = (module, connect)

    def subscribe(self, callback: Callable[..., None]) -> Unsubscribe:
        safe = guarded(callback)
        self.callbacks += (safe,)
        if self._source:
            source, self._source = self._source, None
            after_import(*source)

        def unsubscribe() -> None:
            self.callbacks = tuple(other for other in self.callbacks if other is not safe)

        return unsubscribe


def _connect_steps(torch: Any) -> None:
    import sys

    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        # Tracing our callbacks would break the graph of a compiled step.
        if not is_compiling():
            for callback in _steps.callbacks:
                callback(optimizer)

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)


def _connect_batches(dataloader: Any) -> None:
    original = dataloader._BaseDataLoaderIter.__next__

    def __next__(iterator: Any) -> Any:
        started = time.perf_counter()
        batch = original(iterator)
        waited = time.perf_counter() - started
        for callback in _batches.callbacks:
            callback(iterator, batch, waited)
        return batch

    dataloader._BaseDataLoaderIter.__next__ = __next__


def _connect_workers(worker: Any) -> None:
    import functools

    original = worker._worker_loop

    # It keeps its name, so that spawn and forkserver pickle it as torch's own function.
    @functools.wraps(original)
    def _worker_loop(*args: Any, **kwargs: Any) -> Any:
        code = original.__code__
        named = {**dict(zip(code.co_varnames[: code.co_argcount], args)), **kwargs}
        for callback in _workers.callbacks:
            callback(named.get("worker_id", 0), named.get("num_workers", 1))
        return original(*args, **kwargs)

    worker._worker_loop = _worker_loop


_steps = _Event("torch", _connect_steps)
_batches = _Event("torch.utils.data.dataloader", _connect_batches)
_workers = _Event("torch.utils.data._utils.worker", _connect_workers)


def on_step(callback: Callable[[Any], None]) -> Unsubscribe:
    """`callback(optimizer)` after each optimizer step."""
    return _steps.subscribe(callback)


def on_batch(callback: Callable[[Any, Any, float], None]) -> Unsubscribe:
    """`callback(iterator, batch, seconds_waited)` for each batch of any DataLoader."""
    return _batches.subscribe(callback)


def on_worker_start(callback: Callable[[int, int], None]) -> Unsubscribe:
    """`callback(worker_id, num_workers)` in each new DataLoader worker, before its first sample."""
    return _workers.subscribe(callback)
