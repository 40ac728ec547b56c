"""What pooling and resampling share: the axes of native/resampling.h, and the tensors that its kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from . import native, timing

WINDOW, ADAPTIVE, NEAREST, NEAREST_EXACT, LINEAR, CUBIC, REFLECT, REPLICATE = range(8)
BY_WINDOW, BY_INPUTS = -1, 0
SMALLEST = 1 << 14  # elements a thread, from which the quickest of our kernels repays its call through Python
_MOST_TAPS = 1 << 20  # along an axis; it keeps the kernels' tables under some tens of MB


class Axis(NamedTuple):
    kind: int = WINDOW
    inputs: int = 1
    outputs: int = 1
    padding: int = 0
    size: int = 1
    stride: int = 1
    dilation: int = 1
    divisor: int = BY_INPUTS
    align_corners: bool = False


class Grid(NamedTuple):
    native: Any
    inputs: tuple[int, ...]  # the shapes of whole tensors
    outputs: tuple[int, ...]
    planes: int
    key: tuple[Any, ...]


def smallest(factor: int = 1) -> int:
    return int(factor * SMALLEST * min(torch.get_num_threads(), 16))  # with more, torch leaves some idle


def is_planar(x: Any) -> bool:
    """Whether torch's result for `x` is contiguous. It is channels-last otherwise, and those kernels are quick."""
    return x.dtype is torch.float32 and (x.dim() < 4 or x.stride(1) > x.stride(-1) > 0)


@lru_cache(1024)
def grid_of(shape: tuple[int, ...], axes_of: Callable[..., list[Axis] | None], *settings: Any) -> Grid | None:
    """None for what torch would refuse, and for what we leave to it."""
    axes = axes_of(shape, *settings)
    if not axes or not 1 <= len(shape) - len(axes) <= 2 or min(shape) < 1:
        return None
    if not all(axis.outputs > 0 and max(axis.inputs, axis.outputs * axis.size) <= _MOST_TAPS for axis in axes):
        return None
    leading, outputs = tuple(shape[: -len(axes)]), tuple(axis.outputs for axis in axes)
    if max(math.prod(shape[-len(axes) :]), math.prod(outputs)) >= 1 << 31:
        return None
    struct = native.Grid(*(native.Axis(*axis) for axis in [Axis(), Axis(), *axes][-3:]))
    return Grid(struct, tuple(shape), leading + outputs, math.prod(leading), (math.prod(leading), *axes))


def resampled(operator: str, grid: Grid | None, backward: bool, x: Any, *rest: Any) -> Any:
    """An operator's result for `x`, which is the input or the output's gradient, and its other arguments."""
    if grid is None or x.shape != (grid.outputs if backward else grid.inputs) or not is_planar(x):
        return NotImplemented

    def ours() -> Any:
        out = x.new_empty(grid.inputs if backward else grid.outputs)
        native.resample(x.contiguous(), out, grid.native, grid.planes, backward)
        return out

    return timing.if_faster(operator, grid.key, ours, x, *rest)


def frozen(settings: Sequence[Any]) -> list[Any]:
    return [tuple(each) if isinstance(each, list) else each for each in settings]
