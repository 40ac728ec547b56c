"""torch.compile without the wrapper module, which would rename every key of a checkpoint."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from ..notices import notices


class Backwards:
    """A compiled graph cannot be differentiated twice, so the first step runs plain and shows if it is."""

    def __init__(self) -> None:
        self._finished_one = False
        self._second_order = False
        torch.autograd.grad = self._watching(torch.autograd.grad, 4, ends_step=False)
        torch.autograd.backward = self._watching(torch.autograd.backward, 3, ends_step=True)

    def _watching(self, function: Callable[..., Any], position: int, ends_step: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("create_graph") or any(args[position : position + 1]):
                self._second_order = True
                notices.tell("--compile is off: the script differentiates twice (create_graph=True)")
            self._finished_one |= ends_step
            return function(*args, **kwargs)

        return watched

    def allow_compiling(self, inputs: list[Any]) -> bool:
        if not torch.is_grad_enabled():
            return True
        # An input made to require a gradient announces a penalty, which may be due only every few steps.
        penalty = any(tensor.requires_grad and tensor.is_leaf for tensor in inputs)
        return self._finished_one and not self._second_order and not penalty


def suits(model: Any) -> bool:
    return bool(model._modules) and next(model.parameters(), None) is not None


def is_compiled_by_script(model: Any) -> bool:
    return (
        type(model).__name__ == "OptimizedModule"
        or isinstance(model, torch.jit.ScriptModule)
        or model._compiled_call_impl is not None
    )


def compiled_call() -> Callable[..., Any]:
    """A function `(model, *args, **kwargs)`, for one model."""
    from torch._functorch import config

    # The first would forbid retain_graph=True. The second brings a failure forward to where we can retry.
    for name, value in ("donated_buffer", False), ("force_non_lazy_backward_lowering", True):
        if hasattr(config, name):
            setattr(config, name, value)
    # torch allows each code object only a few compilations, so each model gets its own.
    call: Callable[..., Any] = torch.compile(types.FunctionType(_call.__code__.replace(), globals()))
    return call


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)
