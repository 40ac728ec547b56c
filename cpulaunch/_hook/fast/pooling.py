"""Max and average pooling. torch's kernels for contiguous tensors are scalar, and its 1-D ones call the 2-D ones."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from . import native, timing
from .grids import ADAPTIVE, BY_INPUTS, BY_WINDOW, WINDOW, Axis, frozen, grid_of, is_planar, resampled, smallest
from .operators import replace_kernel

Sizes = tuple[int, ...]


def install() -> None:
    for rank in (2, 3):
        for name, axes_of, forward, backward in [
            (f"aten::max_pool{rank}d_with_indices", _max_axes, _max, _max_backward),
            (f"aten::avg_pool{rank}d", _average_axes, _average, _average_backward),
            (f"aten::_adaptive_avg_pool{rank}d", _adaptive_axes, _average, _average_backward),
        ]:
            replace_kernel(name, partial(forward, name, axes_of, rank), smallest=smallest())
            name += "_backward"
            least = smallest(8 if backward is _max_backward else 1)  # torch's is nearly as quick
            replace_kernel(name, partial(backward, name, axes_of, rank), argument=1, smallest=least)
    replace_kernel("aten::div.Scalar", _spread, smallest=smallest(4))


def samples() -> list[Any]:
    def pool(x: Any) -> Any:
        flat = functional.avg_pool2d(x, 3, 2, 1), functional.adaptive_avg_pool2d(x, (5, 7)), x.mean((2, 3))
        deep = functional.max_pool3d(x, 2), functional.avg_pool3d(x, 2), functional.adaptive_avg_pool3d(x, 3)
        return functional.max_pool2d(x, 3, 2, 1), *flat, *deep

    return [(pool, [torch.randn(2, 32, 63, 67)])]


def _max_axes(
    shape: Sizes,
    rank: int,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> list[Axis] | None:
    settings = [each * rank if len(each) == 1 else each for each in (padding, size, stride or size, dilation)]
    if len(shape) <= rank or any(len(each) != rank for each in settings):
        return None
    axes = []
    for inputs, pad, taps, step, gap in zip(shape[-rank:], *settings):
        if min(taps, step, gap) < 1 or not 0 <= pad <= taps // 2 or (pad and gap > inputs) or inputs + 2 * pad < taps:
            return None
        outputs = (inputs + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil) // step + 1
        outputs -= ceil and (outputs - 1) * step >= inputs + pad  # the last window must begin in the input
        axes.append(Axis(WINDOW, inputs, outputs, pad, taps, step, gap))
    return axes


def _average_axes(
    shape: Sizes,
    rank: int,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[Axis] | None:
    axes = _max_axes(shape, rank, size, stride, padding, (1,), ceil)
    if (
        not axes
        or (divisor is not None and divisor < 1)
        or any(axis.size > axis.inputs for axis in axes[: 3 * (rank == 3)])
    ):
        return None
    divisors = [divisor, 1, 1] if divisor else [BY_WINDOW if counts_padding else BY_INPUTS] * rank
    return [axis._replace(divisor=each) for axis, each in zip(axes, divisors)]


def _adaptive_axes(shape: Sizes, rank: int, outputs: Sizes) -> list[Axis] | None:
    return (
        [Axis(ADAPTIVE, *pair) for pair in zip(shape[-rank:], outputs)] if len(outputs) == rank < len(shape) else None
    )


def _average(name: str, axes_of: Any, rank: int, x: Any, *settings: Any) -> Any:
    return resampled(name, grid_of(x.shape, axes_of, rank, *frozen(settings)), False, x, *settings)


def _average_backward(name: str, axes_of: Any, rank: int, gradient: Any, x: Any, *settings: Any) -> Any:
    grid = grid_of(x.shape, axes_of, rank, *frozen(settings or [gradient.shape[-rank:]]))  # an adaptive one has none
    return resampled(name, grid, True, gradient, x, *settings) if is_planar(x) else NotImplemented


def _max(name: str, axes_of: Any, rank: int, x: Any, *settings: Any) -> Any:
    grid = grid_of(x.shape, axes_of, rank, *frozen(settings))
    if grid is None or not is_planar(x):
        return NotImplemented

    def ours() -> Any:
        out, places = x.new_empty(grid.outputs), x.new_empty(grid.outputs, dtype=torch.int64)
        native.max_pool(x.contiguous(), out, places, grid.native, grid.planes)
        return out, places

    return timing.if_faster(name, grid.key, ours, x, *settings)


def _max_backward(name: str, axes_of: Any, rank: int, gradient: Any, x: Any, *rest: Any) -> Any:
    grid, places = grid_of(x.shape, axes_of, rank, *frozen(rest[:-1])), rest[-1]
    if grid is None or not is_planar(x) or not gradient.shape == places.shape == grid.outputs:
        return NotImplemented

    def ours() -> Any:
        out, sizes = x.new_empty(grid.inputs), (math.prod(grid.inputs[-rank:]), math.prod(grid.outputs[-rank:]))
        native.max_pool_backward(gradient.contiguous(), places.contiguous(), out, grid.planes, *sizes)
        return out

    return timing.if_faster(name, grid.key, ours, gradient, x, *rest)


def _spread(x: Any, divisor: Any) -> Any:
    """The gradient of a mean over the last dimensions, as in global pooling. torch expands first, and then divides."""
    if x.stride(-1) or x.size(-1) < 2 or type(divisor) not in (int, float):
        return NotImplemented
    distinct = x.as_strided([size if stride else 1 for size, stride in zip(x.shape, x.stride())], x.stride())
    if not distinct.is_contiguous():
        return NotImplemented
    return x.new_empty(x.shape).copy_(distinct / divisor)
