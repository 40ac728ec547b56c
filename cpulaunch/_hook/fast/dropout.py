"""Dropout in one parallel pass. No mask is kept: the backward pass draws it again from the call's seed."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..core.torch_internals import never_compiled
from . import native, streams
from .calls import laid_out, ordinary, ordinary_backward, replace

# Under this many elements, torch's serial draws cost less than a call through Python.
SMALLEST = 4096


def install() -> None:
    replace("aten::dropout", _dropout)
    replace("aten::dropout_", _dropout_in_place)


def _dropout(x: Any, p: float, train: bool) -> Any:
    if not (train and 0 < p < 1 and ordinary(x) and x.numel() >= (1 if streams.is_own() else SMALLEST)):
        return NotImplemented
    if native.load("dropout"):
        return _Dropout.apply(x, p, streams.next_seed())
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


def _masked(x: Any, p: float, seed: int, out: Any) -> Any:
    """The mask follows the order in memory of `out`."""
    native.load("dropout").dropout(laid_out(x, out), out, out.numel(), p, seed)
    return out


class _Dropout(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, p: float, seed: int) -> Any:
        out = _masked(x, p, seed, torch.empty_like(x))
        ctx.mask = (p, seed, out.stride())
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        p, seed, strides = ctx.mask
        out = torch.empty_strided(gradient.shape, strides, dtype=torch.float32, device="cpu")
        if ordinary_backward(gradient):
            return _masked(gradient, p, seed, out), None, None
        return gradient * _masked(out.fill_(1), p, seed, out), None, None
