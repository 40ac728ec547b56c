"""SiLU, Mish, ELU, SELU, tanh and PReLU's gradient. torch's ReLUs and hard activations are as quick as memory."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from . import native
from .operators import replace_kernel

_KINDS = {"silu": 0, "mish": 1, "elu": 2, "tanh": 3}  # as in native/activations.h
SMALLEST = 1 << 15  # elements


def install() -> None:
    for name, kind in _KINDS.items():
        replace_kernel(f"aten::{name}", partial(_forward, kind, False), smallest=SMALLEST)
        replace_kernel(f"aten::{name}_", partial(_forward, kind, True), smallest=SMALLEST)
    for name in ("silu", "mish"):
        replace_kernel(f"aten::{name}_backward", partial(_backward, _KINDS[name]), smallest=SMALLEST)
    replace_kernel("aten::_prelu_kernel_backward", _prelu_backward, smallest=SMALLEST)


def samples() -> list[Any]:
    def activate(x: Any, slopes: Any) -> Any:
        smooth = [function(x) for function in (functional.silu, functional.mish, functional.selu, torch.tanh)]
        return *smooth, functional.silu(x * 2, inplace=True), functional.prelu(x, slopes)

    return [(activate, [3 * torch.randn(2, 3, 75, 75), torch.randn(3)])]


def _forward(kind: int, in_place: bool, x: Any, alpha: Any = 1, scale: Any = 1, rate: Any = 1) -> Any:
    if not _is_dense(x) or not rate > 0:
        return NotImplemented
    out = x if in_place else torch.empty_like(x)
    native.activate(kind, x, None, out, x.numel(), alpha * scale, scale, rate)
    return out


def _backward(kind: int, gradient: Any, x: Any) -> Any:
    if (
        gradient.shape != x.shape
        or gradient.stride() != x.stride()
        or x.dtype is not gradient.dtype
        or not _is_dense(x)
    ):
        return NotImplemented
    out = torch.empty_like(x)
    native.activate(kind, x, gradient, out, x.numel(), 0, 0, 0)
    return out


def _is_dense(x: Any) -> bool:
    return x.is_contiguous() or x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()  # type: ignore[no-any-return]


def _prelu_backward(gradient: Any, x: Any, slopes: Any) -> Any:
    """Autograd sums the second result to the slopes' shape, which is [1, channels or 1, 1, ...]."""
    channels = slopes.numel()
    if x.dim() < 2 or slopes.shape != (1, channels) + (1,) * (x.dim() - 2) or channels not in (1, x.size(1)):
        return NotImplemented
    if gradient.shape != x.shape or not all(
        each.is_contiguous() and each.dtype is gradient.dtype for each in (gradient, x, slopes)
    ):
        return NotImplemented
    planes = len(x) * channels if channels > 1 else 1
    if x.numel() < 8 * planes:
        return NotImplemented
    results = torch.empty_like(x), torch.empty_like(x)
    native.prelu_backward(gradient, x, slopes, *results, planes, channels, x.numel() // planes)
    return results
