"""Finds the calls that may be split: those of a module with weights, from outside any other, in the main thread."""

from __future__ import annotations

import atexit
import gc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..core import torch_internals
from ..core.steps import on_backward
from ..whole_model.calls import only_wraps
from .forward import Splitter
from .model import Model
from .trace import check_layer, running

_in_backward = torch_internals.resolve(torch_internals.CURRENT_BACKWARD)


class _Thread(threading.local):
    inside = False


class Calls:
    def __init__(self, config: dict[str, Any]) -> None:
        self._splitter = Splitter(config)
        self._models: dict[int, Model] = {}  # by id, since a module need not have a hash
        self._thread = _Thread()
        self._pid = os.getpid()
        atexit.register(self._splitter.tell_if_unused)
        gc.callbacks.append(self._forget_states)
        if not config["forced"]:
            on_backward(lambda loss: None)  # so that backward passes are counted

    def wrap(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        thread, outermost = self._thread, self._outermost
        is_compiling, in_compiled_frame = torch.compiler.is_compiling, torch_internals.compiled_frames_test(torch)

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or in_compiled_frame():
                return inner(module, *args, **kwargs)
            if running.mode is not None:
                return check_layer(inner, module, args, kwargs)
            if thread.inside:
                return inner(module, *args, **kwargs)
            return outermost(inner, module, args, kwargs)

        return __call__

    def _outermost(self, inner: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        model = self._models.get(id(module))
        if only_wraps(module) or (model is None and not torch_internals.has_weights(module)):  # a loss, a transform
            return inner(module, *args, **kwargs)
        self._thread.inside = True
        try:
            # A worker, a recomputation or an export.
            if os.getpid() != self._pid or _in_backward() != -1 or torch.jit.is_tracing():
                return inner(module, *args, **kwargs)
            if threading.get_ident() != threading.main_thread().ident:
                self._splitter.tell(type(module).__name__, "it is called outside the main thread")
                return inner(module, *args, **kwargs)
            if model is None:
                model = self._models[id(module)] = Model(type(module).__name__, self._splitter)
                weakref.finalize(module, self._models.pop, id(module))
            return model.call(inner, module, args, kwargs)
        finally:
            self._thread.inside = False

    def _forget_states(self, phase: str, info: dict[str, int]) -> None:
        """A State may lead back to its model, which could then never be freed. It is quickly made again."""
        if phase == "start" and info["generation"] == 2:
            for model in list(self._models.values()):
                model.state = None
