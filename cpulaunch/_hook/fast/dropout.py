"""Dropout in one parallel pass, through `native_dropout` as on a GPU. A mask depends on seed and shape alone."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from . import native, streams
from .operators import flags, laid_out, replace_composite, replace_kernel

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # all are computed in the first
_SMALLEST = 2048  # elements. For fewer, torch's serial draws cost less than the way through Python.


def smallest() -> int:
    """The shards of a batch differ in size, and must all take the same path."""
    return 1 if "split" in flags else _SMALLEST


def install() -> None:
    for replace in partial(replace_composite, fuses=False), replace_kernel:  # the second is for inference_mode
        replace("aten::dropout", _dropout, smallest=smallest(), dtypes=DTYPES)
        replace("aten::dropout_", _dropout_in_place, smallest=smallest(), dtypes=DTYPES)
    replace_kernel("aten::native_dropout", _draw, smallest=smallest(), dtypes=DTYPES)
    replace_kernel("aten::native_dropout_backward", _backward, smallest=smallest(), dtypes=DTYPES)


def _dropout(x: Any, p: float, train: bool) -> Any:
    return torch.native_dropout(x, p, True)[0] if train and 0 < p < 1 and x.layout is torch.strided else NotImplemented


def _dropout_in_place(x: Any, p: float, train: bool) -> Any:
    dropped = _dropout(x, p, train)
    # Through copy_, so that torch makes its checks of a write, and rebases the views.
    return dropped if dropped is NotImplemented else x.copy_(dropped)


def _draw(x: Any, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p < 1:
        return NotImplemented
    out, mask = dropped(x.contiguous().float(), p, streams.next_seed())
    return (out.to(x.dtype) if x.is_contiguous() else torch.empty_like(x).copy_(out)), mask


def dropped(x: Any, p: float, seed: int) -> tuple[Any, Any]:
    """For a contiguous `x`: the result, and the mask."""
    out, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    native.dropout(x, out, mask, x.numel(), p, seed)
    return out, mask


def _backward(gradient: Any, mask: Any, scale: float) -> Any:
    if mask.dtype is not torch.bool or mask.shape != gradient.shape:
        return NotImplemented
    out = torch.empty_like(gradient, dtype=torch.float32)
    if mask.stride() != out.stride():
        mask = torch.empty_like(out, dtype=torch.bool).copy_(mask)
    native.dropout_backward(laid_out(gradient.float(), out), mask, out, out.numel(), scale)
    return out.to(gradient.dtype)


def samples() -> list[Any]:
    def whatever_the_mask(x: Any) -> Any:
        y = torch.dropout(x, 0.3, True)
        return torch.where(y == 0, x / 0.7, y), (y == 0).to(x.dtype).mean().round(decimals=1)

    return [(whatever_the_mask, (torch.rand(37, 1001) + 1,))]
