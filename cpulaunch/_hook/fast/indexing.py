"""Sums of rows by index, as graph networks make them: index_add, scatter_add, and the gradients of their inverses.

torch adds a row with an operator call, sorts the indices on every call, or makes an atomic addition of each element.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..core.torch_internals import is_view, never_compiled
from . import native
from .calls import ordinary, replace

SMALLEST = 1 << 16  # elements of the source


def install() -> None:
    for suffix, in_place in ("", False), ("_", True):
        replace(f"aten::index_add{suffix}", partial(_index_add, in_place))
        replace(f"aten::scatter_add{suffix}", partial(_scatter_add, in_place))
    replace("aten::_index_put_impl_", _gradient_of_indexing)


def _index_add(in_place: bool, target: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    if not (
        ordinary(target, source)
        and source.numel() >= SMALLEST
        and alpha == 1
        and ordinary(index, dtype=torch.int64)
        and dim in (0, -target.dim())
        and target.dim() == source.dim()
        and (*index.shape, *target.shape[1:]) == source.shape
        and (not in_place or _may_write(target, source))
        and native.load("indexing")
    ):
        return NotImplemented
    lowest, highest = index.aminmax()
    if lowest.item() < 0 or highest.item() >= target.shape[0]:
        return NotImplemented
    target = target if in_place else target.clone(memory_format=torch.contiguous_format)
    return _AddRows.apply(target, index.contiguous(), source.contiguous())


def _may_write(target: Any, source: Any) -> bool:
    """Views and leaves are left to torch, which has rules for writing to them."""
    shared = target.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return target.is_contiguous() and not (shared or is_view(target) or (target.requires_grad and target.is_leaf))


def _scatter_add(in_place: bool, target: Any, dim: int, index: Any, source: Any) -> Any:
    if not (ordinary(index, dtype=torch.int64) and index.dim() > 1 and index.numel() >= SMALLEST):
        return NotImplemented
    if not (ordinary(source) and index.shape == source.shape) or any(index.stride()[1:]):
        return NotImplemented
    return _index_add(in_place, target, dim, index.flatten(1)[:, 0], source)


def _gradient_of_indexing(
    target: Any, indices: list[Any], values: Any, adds: bool = False, unsafe: bool = False
) -> Any:
    """Only autograd calls this operator from above itself, for the gradient of x[index]."""
    if not (adds and len(indices) == 1 and ordinary(values) and values.numel() >= SMALLEST):
        return NotImplemented
    index = indices[0]
    if index is None or not (ordinary(index, dtype=torch.int64) and index.dim()):
        return NotImplemented
    if values.shape[: index.dim()] != index.shape:
        return NotImplemented
    return _index_add(True, target, 0, index.flatten(), values.flatten(0, index.dim() - 1))


class _AddRows(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, target: Any, index: Any, source: Any) -> Any:
        native.load("indexing").add_rows(target, index, source, len(target), len(index), source.numel() // len(index))
        ctx.mark_dirty(target)
        ctx.save_for_backward(index)
        return target

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None, gradient.index_select(0, *ctx.saved_tensors) if ctx.needs_input_grad[2] else None
