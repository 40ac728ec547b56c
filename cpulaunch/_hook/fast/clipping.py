"""clip_grad_norm_ and clip_grad_value_, each as one native call."""

from __future__ import annotations

from typing import Any

import torch

from ..core.patching import patch
from ..core.torch_dispatcher import never_compiled
from ..core.torch_internals import mark_written
from . import handles, native
from .operators import ran

_LARGEST = torch.finfo(torch.float32).max


def install() -> None:
    handles.connect()
    patch("fast", "torch.nn.utils.clip_grad:clip_grad_norm_", _by_norm)
    patch("fast", "torch.nn.utils.clip_grad:clip_grad_value_", _by_value)


def _listed(parameters: Any) -> Any:
    """An empty generator is handed on as one, since torch warns of it."""
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters) or parameters


@never_compiled
def _clipped(parameters: Any, limit: Any, finite_only: bool | None) -> Any:
    """By value if `finite_only` is None. Returns None if torch has to do it."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if not (gradients and isinstance(limit, (int, float)) and (0 <= limit < _LARGEST or limit == float("inf"))):
        return None
    norm = torch.empty((), dtype=torch.float32, device="cpu")
    if finite_only is None:
        done = native.clip_by_value(gradients, limit)
    else:
        done = native.clip_by_norm(gradients, limit, finite_only, norm)
    if not done:
        return None
    mark_written(gradients)
    ran["clipping"] += 1
    return norm


def _by_norm(inner: Any) -> Any:
    def clip_grad_norm_(
        parameters: Any, max_norm: Any, norm_type: Any = 2.0, error_if_nonfinite: bool = False, *more: Any, **named: Any
    ) -> Any:
        if norm_type == 2 and len(more) < 2 and named.keys() <= {"foreach"} and handles.unobserved():
            parameters = _listed(parameters)
            if (norm := _clipped(parameters, max_norm, bool(error_if_nonfinite))) is not None:
                return norm
        return inner(parameters, max_norm, norm_type, error_if_nonfinite, *more, **named)

    return clip_grad_norm_


def _by_value(inner: Any) -> Any:
    def clip_grad_value_(parameters: Any, clip_value: Any, *more: Any, **named: Any) -> Any:
        if len(more) < 2 and named.keys() <= {"foreach"} and handles.unobserved():
            parameters = _listed(parameters)
            if _clipped(parameters, clip_value, None) is not None:
                return None
        return inner(parameters, clip_value, *more, **named)

    return clip_grad_value_


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def clip(*tensors: Any) -> list[Any]:
        parameters = [torch.empty_like(x) for x in tensors]
        for parameter, x in zip(parameters, tensors):
            parameter.grad = x.detach().clone()
        torch.nn.utils.clip_grad_value_(parameters, 2)
        return [torch.nn.utils.clip_grad_norm_(parameters, 3), *(parameter.grad for parameter in parameters)]

    return [(clip, (torch.randn(300, 221), torch.randn(5, 7).T))]
