"""Finds the script's models: a model is a module that is called from outside any other."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ..core import torch_internals as internals
from ..core.patching import patch
from . import layout
from .model import Model, Shared


class _Thread(threading.local):
    inside = False


def install(use: list[str]) -> None:
    calls = _Calls("channels_last" in use, [name for name in use if name != "channels_last"])
    if "channels_last" in use:
        layout.install()
    if use != ["channels_last"]:
        return calls.start()

    # A job without convolutions then runs no code of ours.
    def starting(inner: Any) -> Any:
        def create(module: Any, /, *args: Any, **kwargs: Any) -> None:
            inner(module, *args, **kwargs)
            if isinstance(module, layout.CONVOLUTIONS):
                calls.start()

        return create

    patch("accelerate", internals.NEW_CONVOLUTION, starting)
    patch("accelerate", internals.LOADED_CONVOLUTION, starting)


class _Calls:
    def __init__(self, channels_last: bool, whole_call: list[str]) -> None:
        self._channels_last = channels_last
        self._shared = Shared(whole_call) if whole_call else None
        self._models: dict[int, Model] = {}  # by id, since a module need not have a hash
        self._thread = _Thread()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            patch("accelerate", "torch.nn.modules.module:Module.__call__", self._wrap)

    def _wrap(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        thread, outermost, layouts = self._thread, self._outermost, layout.thread
        is_compiling, in_compiled_frame = torch.compiler.is_compiling, internals.compiled_frames_test(torch)

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or in_compiled_frame():
                return plain(module, *args, **kwargs)
            if not thread.inside:
                return outermost(plain, module, args, kwargs)
            if layouts.converting:
                return layout.call_layer(plain, module, args, kwargs)
            return plain(module, *args, **kwargs)

        return __call__

    def _outermost(self, plain: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if only_wraps(module):
            return plain(module, *args, **kwargs)
        self._thread.inside, layout.thread.converting = True, self._channels_last

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A convolution on its own would only convert there and back.
            result = layout.call_layer(plain, module, args, kwargs, convert=False)
            layout.restore_all(result)
            return result

        try:
            # In a backward pass, activation checkpointing runs a part of a model again, and must get what it got.
            if self._shared is None or internals.resolve(internals.CURRENT_BACKWARD)() != -1:
                return call(module, *args, **kwargs)
            if id(module) not in self._models:
                self._models[id(module)] = Model(self._shared)
                weakref.finalize(module, self._models.pop, id(module))
            return self._models[id(module)].call(call, module, *args, **kwargs)
        finally:
            self._thread.inside = layout.thread.converting = False


def only_wraps(module: Any) -> bool:
    """Whether the model is further in. These talk to other ranks or step optimizers: never run them twice."""
    if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        return True
    # Under DDP, Lightning sends its whole training_step through `forward`, which is then no bound method.
    redirected = type(vars(module).get("forward")) is FunctionType and hasattr(type(module), "training_step")
    return redirected or type(module).__name__ == "FullyShardedDataParallel"
