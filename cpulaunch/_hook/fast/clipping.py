"""The two passes of clip_grad_norm_. torch takes each norm on one thread, and scales the gradients even by 1."""

from __future__ import annotations

from typing import Any

import torch

from ..core.torch_internals import mark_written
from . import native
from .calls import ordinary, replace

_PIECE = 4096  # as in clipping.c
# torch keeps to one thread unless a tensor is larger, and a forked child can rely on that.
_LARGEST_SERIAL = 32768
# A call, and the checks of each tensor, cost as much as summing so many elements.
_COST_OF_A_CALL, _COST_OF_A_TENSOR = 1 << 17, 4096


def install() -> None:
    replace("aten::_foreach_norm.Scalar", _norms)
    replace("aten::_foreach_mul_.Tensor", _scale)


def _sizes(tensors: list[Any]) -> tuple[int, ...] | None:
    """None unless the tensors are dense, need no gradient and are large enough to be worth it."""
    if not ordinary(*tensors) or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return None
    sizes = tuple(map(torch.Tensor.numel, tensors))
    if max(sizes, default=0) <= _LARGEST_SERIAL or sum(sizes) < _COST_OF_A_CALL + _COST_OF_A_TENSOR * len(sizes):
        return None
    dense = all(x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last) for x in tensors)
    return sizes if dense else None


def _norms(tensors: list[Any], order: Any = 2, dtype: Any = None) -> Any:
    if not (order == 2 and dtype is None and (sizes := _sizes(tensors)) and native.load("clipping")):
        return NotImplemented
    total, count = sum(sizes), len(sizes)
    pieces, norms = tensors[0].new_empty(total // _PIECE + count), tensors[0].new_empty(count)
    native.load("clipping").norms(tuple(map(torch.Tensor.data_ptr, tensors)), sizes, count, total, pieces, norms)
    return norms.unbind()


def _scale(tensors: list[Any], factor: Any) -> Any:
    if not (ordinary(factor) and not (factor.dim() or factor.requires_grad) and factor.item() == 1 and _sizes(tensors)):
        return NotImplemented
    return mark_written(tensors)
