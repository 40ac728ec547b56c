"""`contiguous` of transposed matrices, which includes changes to and from channels-last.

torch copies one element at a time, and a single matrix on one thread. This transposes blocks in registers.
"""

from __future__ import annotations

from typing import Any

import torch

from . import native
from .calls import ordinary, replace

SMALLEST = 1 << 16  # elements
FEWEST_ROWS = 16


def install() -> None:
    replace("aten::contiguous", _contiguous)


def _contiguous(x: Any, *, memory_format: Any = torch.contiguous_format) -> Any:
    if not ordinary(x) or x.numel() < SMALLEST:
        return NotImplemented
    dimensions = list(zip(x.shape, x.stride()))
    if (x.dim(), memory_format) in ((4, torch.channels_last), (5, torch.channels_last_3d)):
        dimensions.append(dimensions.pop(1))
    elif memory_format != torch.contiguous_format:
        return NotImplemented
    sizes = _stored_matrices(dimensions)
    if sizes is None or min(sizes[1:]) < FEWEST_ROWS or native.load("transposes") is None:
        return NotImplemented
    return _Transposed.apply(x, memory_format, sizes)


def _stored_matrices(dimensions: list[tuple[int, int]]) -> tuple[int, int, int] | None:
    """Count, rows and columns, if these sizes and strides show dense matrices with rows and columns swapped."""
    merged: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    if len(merged) not in (2, 3):
        return None
    (columns, _), (rows, _) = merged[-2:]
    count = merged[0][0] if len(merged) == 3 else 1
    dense = [(count, rows * columns), (columns, 1), (rows, columns)]
    return (count, rows, columns) if merged == dense[-len(merged) :] else None


class _Transposed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, memory_format: Any, sizes: tuple[int, int, int]) -> Any:
        out = torch.empty_like(x, memory_format=memory_format)
        native.load("transposes").transpose_each(x, out, *sizes)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None, None
