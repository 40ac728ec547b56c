"""Dropout in one parallel pass. No mask is kept: the backward pass draws it again from the call's seed."""

from __future__ import annotations

from typing import Any

import torch

from ..torch_internals import never_compiled
from . import native, streams
from .calls import ordinary, replace

# Under this many elements, torch's serial draws cost less than a call through Python.
SMALLEST = 4096


def install() -> None:
    replace("aten::dropout", _dropout)
    replace("aten::dropout_", _dropout_in_place)


def _is_ours(x: Any, p: float, train: bool) -> bool:
    return (
        train
        and 0 < p < 1
        and ordinary(x)
        and x.numel() >= (1 if streams.is_own() else SMALLEST)
        and native.load("dropout") is not None
    )


def _dropout(x: Any, p: float, train: bool) -> Any:
    return _Dropout.apply(x, p, streams.next_seed(), None) if _is_ours(x, p, train) else NotImplemented


def _dropout_in_place(x: Any, p: float, train: bool) -> Any:
    # Through copy_, so that torch makes its checks of a write, and rebases the views.
    return x.copy_(_Dropout.apply(x, p, streams.next_seed(), None)) if _is_ours(x, p, train) else NotImplemented


class _Dropout(torch.autograd.Function):  # type: ignore[misc]
    """Linear in `x`, and so its own derivative. The mask follows the order in memory that `strides` gives."""

    @staticmethod
    def forward(ctx: Any, x: Any, p: float, seed: int, strides: tuple[int, ...] | None) -> Any:
        out = torch.empty_like(x) if strides is None else x.new_empty_strided(x.shape, strides)
        ctx.mask = (p, seed, out.stride())
        native.load("dropout").dropout(x if x.stride() == out.stride() else out.copy_(x), out, out.numel(), p, seed)
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        if ordinary(gradient):
            return _Dropout.apply(gradient, *ctx.mask), None, None, None
        p, seed, strides = ctx.mask
        factors = torch.empty_strided(gradient.shape, strides, dtype=torch.float32, device="cpu").fill_(1)
        native.load("dropout").dropout(factors, factors, factors.numel(), p, seed)
        return gradient * factors, None, None, None
