"""Contiguous copies of transposed matrices and of channels-last images, as `contiguous` and `reshape` make them.

torch copies one element at a time, and a single matrix on one thread. This transposes blocks in registers.
"""

from __future__ import annotations

from typing import Any

import torch

from . import native
from .operators import replace_kernel

SMALLEST = 1 << 16  # elements
FEWEST_ROWS = 16


def install() -> None:
    replace_kernel("aten::clone", _clone, smallest=SMALLEST, only_strided=True)


def _clone(x: Any, *, memory_format: Any = None) -> Any:
    sizes = _stored_matrices(list(zip(x.shape, x.stride()))) if memory_format is torch.contiguous_format else None
    if sizes is None or min(sizes[1:]) < FEWEST_ROWS or x.is_neg() or not x.data_ptr():  # clone sees lazy tensors too
        return NotImplemented
    out = x.new_empty(x.shape)
    native.transpose_each(x, out, *sizes)
    return out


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


def samples() -> list[Any]:
    return [(lambda x: x.mT.contiguous(), (torch.randn(3, 150, 147),))]
