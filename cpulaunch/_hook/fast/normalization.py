"""Batch and instance norm in training. torch's kernels are as quick as memory for the other norms and layouts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from . import native, timing
from .grids import is_planar, smallest
from .operators import replace_kernel, torchs_own

_FORWARD, _BACKWARD = "aten::native_batch_norm", "aten::native_batch_norm_backward"


def install() -> None:
    replace_kernel(_FORWARD, _forward, smallest=smallest(2))
    replace_kernel(_BACKWARD, _backward, smallest=smallest(8))


def samples() -> list[Any]:
    def normalize(x: Any, weight: Any, bias: Any) -> Any:
        mean, variance = x.new_zeros(5), x.new_ones(5)
        out = torch.nn.functional.batch_norm(x, mean, variance, weight, bias, training=True)
        return out, weight * mean, weight * variance

    return [(normalize, [torch.randn(3, 5, 135, 137) + 1, torch.randn(5), torch.randn(5)])]


def _sizes(x: Any, *vectors: Any) -> tuple[int, int, int] | None:
    """Batch, channels and pixels, if the call is one for us."""
    if x.dim() < 3 or not is_planar(x):
        return None
    batch, channels = x.shape[:2]
    for each in vectors:
        if each is not None and (each.shape != (channels,) or each.dtype is not x.dtype or not each.is_contiguous()):
            return None
    pixels = x.numel() // (batch * channels)
    return (batch, channels, pixels) if pixels > 1 else None


def _forward(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    sizes = _sizes(x, weight, bias, mean, variance)
    if not training or not sizes or (mean is None) != (variance is None):
        return NotImplemented

    def ours(mean: Any = None, variance: Any = None) -> Any:
        results = x.new_empty(x.shape), x.new_empty(sizes[1]), x.new_empty(sizes[1])
        native.batch_norm(x.contiguous(), weight, bias, mean, variance, momentum, eps, *results, *sizes)
        return results

    torchs = partial(torchs_own(_FORWARD), x, weight, bias, None, None, training, momentum, eps)
    return ours(mean, variance) if timing.wins(_FORWARD, sizes, ours, torchs) else NotImplemented


def _backward(gradient: Any, x: Any, weight: Any, *rest: Any) -> Any:
    _, _, mean, inverse_deviation, training, _, wanted = rest
    sizes = _sizes(x, weight, mean, inverse_deviation)
    if not training or not sizes or mean is None or inverse_deviation is None or gradient.shape != x.shape:
        return NotImplemented

    def ours() -> Any:
        results = [x.new_empty(shape) if want else None for shape, want in zip((x.shape, sizes[1], sizes[1]), wanted)]
        native.batch_norm_backward(
            gradient.contiguous(), x.contiguous(), weight, mean, inverse_deviation, *results, *sizes
        )
        return tuple(results)

    return timing.if_faster(_BACKWARD, (*sizes, wanted[0]), ours, gradient, x, weight, *rest)
