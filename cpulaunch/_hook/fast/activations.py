"""SiLU, Mish, ELU, SELU, tanh, ReLU6 and PReLU's gradient. torch's other ReLUs are as quick as memory."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ..core.torch_dispatcher import never_compiled
from . import native
from .grids import smallest
from .operators import ordinary, ordinary_backward, replace_composite, replace_kernel

_KINDS = {"silu": 0, "mish": 1, "elu": 2, "tanh": 3}  # as in native/activations.h
SMALLEST = 1 << 16  # elements


def install() -> None:
    for name, kind in _KINDS.items():
        replace_kernel(f"aten::{name}", partial(_forward, kind, False), smallest=SMALLEST)
        replace_kernel(f"aten::{name}_", partial(_forward, kind, True), smallest=SMALLEST)
    for name in ("silu", "mish"):
        replace_kernel(f"aten::{name}_backward", partial(_backward, _KINDS[name]), smallest=SMALLEST)
    replace_kernel("aten::_prelu_kernel_backward", _prelu_backward, smallest=SMALLEST)
    replace_composite("aten::hardtanh", partial(_hardtanh, False), smallest=smallest(16))
    replace_composite("aten::hardtanh_", partial(_hardtanh, True), smallest=smallest(16))


def samples() -> list[Any]:
    def activate(x: Any, slopes: Any) -> Any:
        smooth = [function(x) for function in (functional.silu, functional.mish, functional.selu, torch.tanh)]
        return *smooth, functional.silu(x * 2, inplace=True), functional.prelu(x, slopes)

    def clamp(x: Any) -> Any:
        return functional.hardtanh(x * 2, 0, 6, inplace=True)

    return [(activate, [3 * torch.randn(2, 3, 105, 105), torch.randn(3)]), (clamp, [torch.randn(smallest(16) + 3)])]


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


def _hardtanh(in_place: bool, x: Any, low: Any = -1, high: Any = 1) -> Any:
    if not (x.requires_grad and torch.is_grad_enabled() and ordinary(x) and x.is_contiguous() and low < high):
        return NotImplemented
    if in_place and (x.is_leaf or x._base is not None):
        return NotImplemented
    return _Hardtanh.apply(x, in_place, low, high)


class _Hardtanh(torch.autograd.Function):  # type: ignore[misc]
    """Keeps a bit for each element, where torch keeps the input, or a copy if it works in place."""

    @staticmethod
    def forward(ctx: Any, x: Any, in_place: bool, low: float, high: float) -> Any:
        out, inside = x if in_place else torch.empty_like(x), x.new_empty(-(-x.numel() // 512) * 64, dtype=torch.uint8)
        native.hardtanh(x, out, inside, x.numel(), low, high)
        ctx.save_for_backward(inside)
        if in_place:
            ctx.mark_dirty(x)
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        inside = ctx.saved_tensors[0].contiguous()
        direct = ordinary_backward(gradient) and gradient.is_contiguous()
        out = inside.new_empty(gradient.shape, dtype=torch.float32)
        native.hardtanh_backward(gradient if direct else None, inside, out, out.numel())
        return out if direct else torch.ops.aten.hardtanh_backward(gradient, out, 0, 2), None, None, None
