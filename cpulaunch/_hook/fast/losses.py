"""binary_cross_entropy, which torch computes an element at a time."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from . import native
from .operators import replace_kernel

SMALLEST = 512
_LARGEST_SERIAL = 32768
_NONE, _MEAN = 0, 1  # reductions


def install() -> None:
    replace_kernel("aten::binary_cross_entropy", _loss, smallest=SMALLEST)
    replace_kernel("aten::binary_cross_entropy_backward", _gradient, argument=1, smallest=SMALLEST)


def _alike(x: Any, *others: Any) -> bool:
    return all(each.dtype is x.dtype and each.shape == x.shape and each.is_contiguous() for each in (x, *others))


def _takes_team(x: Any, reduction: int) -> bool:
    """Of torch's own steps only the sum is sure to start one."""
    return reduction != _NONE and bool(x.numel() > _LARGEST_SERIAL)


def _loss(x: Any, target: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    if weight is not None or not _alike(x, target):
        return NotImplemented
    each = torch.empty_like(x) if reduction == _NONE else None
    total = native.binary_cross_entropy(x, target, each, x.numel(), _takes_team(x, reduction))
    if math.isnan(total):
        return NotImplemented
    return x.new_full((), total / x.numel() if reduction == _MEAN else total) if each is None else each


def _gradient(gradient: Any, x: Any, target: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    is_one_number = not gradient.dim() and gradient.dtype is x.dtype
    if weight is not None or not (_alike(x, target) if is_one_number else _alike(x, target, gradient)):
        return NotImplemented
    scale = (gradient.item() if is_one_number else 1) / (x.numel() if reduction == _MEAN else 1)
    out, each = torch.empty_like(x), None if is_one_number else gradient
    native.binary_cross_entropy_backward(each, scale, x, target, out, x.numel(), _takes_team(x, reduction))
    return out


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    inputs = torch.rand(50, 21), torch.rand(50, 21)
    return [(partial(functional.binary_cross_entropy, reduction=name), inputs) for name in ("none", "mean")]
