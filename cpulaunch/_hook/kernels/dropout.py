"""Dropout in one parallel pass. No mask is kept: the backward pass draws it again from the call's seed."""

from __future__ import annotations

import sys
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


def _dropout(x: Any, p: float, train: bool) -> Any:
    if not (train and 0 < p < 1 and ordinary(x) and x.numel() >= (1 if streams.is_own() else SMALLEST)):
        return NotImplemented
    if native.load("dropout"):
        return _Dropout.apply(x, p, streams.next_seed(), None)
    return x * _factors_from_numpy(x, p) if "numpy" in sys.modules else NotImplemented


def _dropout_in_place(x: Any, p: float, train: bool) -> Any:
    dropped = _dropout(x, p, train)
    # Through copy_, so that torch makes its checks of a write, and rebases the views.
    return dropped if dropped is NotImplemented else x.copy_(dropped)


def _factors_from_numpy(x: Any, p: float) -> Any:
    """For hosts with no compiler. The draws are serial, as torch's are, but several times faster."""
    factors, bits = torch.empty_like(x), sys.modules["numpy"].random.SFC64(streams.next_seed())
    draws = torch.frombuffer(bits.random_raw(x.numel() // 2 + 1), dtype=torch.int32)
    kept = draws.as_strided(x.shape, factors.stride()) >= int(p * 2**32) - 2**31
    return factors.copy_(kept).div_(1 - p)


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
