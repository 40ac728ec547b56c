"""Sums of rows by index: index_add, scatter_add, and the gradients of their inverses and of embeddings.

torch adds a row with an operator call, sorts the indices on every call, or makes an atomic addition of each element.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from . import native
from .operators import flags, replace_kernel

SMALLEST = 1 << 16  # elements of the source
FEWEST_TOKENS = 1024


def install() -> None:
    if "fast_indexing" in flags:
        for suffix, in_place in ("", False), ("_", True):
            replace_kernel(f"aten::index_add{suffix}", partial(_index_add, in_place), argument=3, smallest=SMALLEST)
            replace_kernel(f"aten::scatter_add{suffix}", partial(_scatter_add, in_place), argument=3, smallest=SMALLEST)
        replace_kernel("aten::_index_put_impl_", _index_put, argument=2, smallest=SMALLEST)
    if "fast_embeddings" in flags:
        tokens = {"argument": 1, "smallest": FEWEST_TOKENS, "dtypes": (torch.int64,)}
        replace_kernel("aten::embedding_dense_backward", _embedding_backward, **tokens)  # type: ignore[arg-type]


def _index_add(in_place: bool, target: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    if not (
        (target.dtype, index.dtype, source.dtype, alpha) == (torch.float32, torch.int64, torch.float32, 1)
        and dim in (0, -target.dim())
        and target.dim() == source.dim()
        and (*index.shape, *target.shape[1:]) == source.shape
        and (not in_place or (target.is_contiguous() and _memory(target) != _memory(source)))
    ):
        return NotImplemented
    target = target if in_place else target.clone(memory_format=torch.contiguous_format)
    sizes = len(target), len(index), source.numel() // len(index)
    return target if native.add_rows(target, index.contiguous(), source.contiguous(), *sizes) else NotImplemented


def _memory(x: Any) -> int:
    return int(x.untyped_storage().data_ptr())


def _scatter_add(in_place: bool, target: Any, dim: int, index: Any, source: Any) -> Any:
    if index.dim() < 2 or index.shape != source.shape or any(index.stride()[1:]):
        return NotImplemented
    return _index_add(in_place, target, dim, index.flatten(1)[:, 0], source)


def _index_put(target: Any, indices: list[Any], values: Any, adds: bool = False, unsafe: bool = False) -> Any:
    index = indices[0] if adds and len(indices) == 1 else None
    if index is None or not index.dim() or values.shape[: index.dim()] != index.shape:
        return NotImplemented
    return _index_add(True, target, 0, index.flatten(), values.flatten(0, index.dim() - 1))


def _embedding_backward(gradient: Any, tokens: Any, rows: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency or gradient.shape[:-1] != tokens.shape:
        return NotImplemented
    out = _index_add(True, gradient.new_zeros(rows, gradient.shape[-1]), 0, tokens.flatten(), gradient.flatten(0, -2))
    if out is not NotImplemented and 0 <= padding < rows:
        out[padding] = 0
    return out


def samples() -> list[Any]:
    index, table, rows = torch.randint(50, (1800,)), torch.randn(50, 37), torch.randn(1800, 37)
    return [
        (lambda table, rows: table.index_add(0, index, rows), (table, rows)),
        (lambda table, rows: table.scatter_add(0, index[:, None].expand_as(rows), rows), (table, rows)),
        (lambda table: table[index], (table,)),
        (lambda table: torch.embedding(table, index, 3), (table,)),
    ]
