"""Finds the script's models: a model is a module that is called from outside any other."""

from __future__ import annotations

import threading
import weakref
from types import FunctionType
from typing import Any

import torch

from ..imports import after_import
from . import layout
from .model import Model, Shared


class _Thread(threading.local):
    inside = False
    converting = False


def install(use: list[str]) -> None:
    if use == ["channels_last"]:
        layout.on_first_convolution(_Calls(use).patch)
    else:
        _Calls(use).patch()


class _Calls:
    def __init__(self, use: list[str]) -> None:
        self._use = use
        self._models: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
        self._thread = _Thread()
        self._plain = torch.nn.Module.__call__

    def patch(self) -> None:
        self._plain = plain = torch.nn.Module.__call__
        self._shared = Shared(self._use, plain, self._thread)
        thread, outermost = self._thread, self._outermost
        is_compiling = torch.compiler.is_compiling
        dynamo_is_active = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or dynamo_is_active():
                return plain(module, *args, **kwargs)
            if not thread.inside:
                return outermost(module, args, kwargs)
            if thread.converting and args and isinstance(module, layout.CONVOLUTIONS):
                return plain(module, layout.to_channels_last(args[0]), *args[1:], **kwargs)
            return plain(module, *args, **kwargs)

        torch.nn.Module.__call__ = __call__
        # All modules share this code, so compiled on its own it would use up torch's limit of variants.
        after_import("torch._dynamo.eval_frame", lambda frames: frames.skip_code(__call__.__code__))

    def _outermost(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _only_wraps(module):
            return self._plain(module, *args, **kwargs)
        model = self._models.get(module)
        self._thread.inside = True
        try:
            if model is not None:
                return model.call(module, args, kwargs)
            if torch._C._current_graph_task_id() != -1:
                # Activation checkpointing runs a part of a model again, and must get what it got before.
                self._thread.converting = self._shared.channels_last
                return module(*args, **kwargs)
            model = self._models[module] = Model(self._shared)
            return model.call(module, args, kwargs)
        finally:
            self._thread.inside = self._thread.converting = False


def _only_wraps(module: Any) -> bool:
    """Whether the model is further in. These talk to other ranks or step optimizers: never run them twice."""
    if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        return True
    # Under DDP, Lightning sends its whole training_step through `forward`, which is then no bound method.
    redirected = type(vars(module).get("forward")) is FunctionType and hasattr(type(module), "training_step")
    return redirected or type(module).__name__ == "FullyShardedDataParallel"
