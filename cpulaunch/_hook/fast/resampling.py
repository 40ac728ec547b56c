"""Interpolation, and the gradients of padding by reflection and replication. torch's kernels for them are scalar."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from .grids import (
    CUBIC,
    LINEAR,
    NEAREST,
    NEAREST_EXACT,
    REFLECT,
    REPLICATE,
    Axis,
    frozen,
    grid_of,
    is_planar,
    resampled,
    smallest,
)
from .operators import replace_kernel

Sizes = tuple[int, ...]
_INTERPOLATIONS = {
    **{f"aten::upsample_nearest{rank}d": (NEAREST, rank) for rank in (1, 2, 3)},
    **{f"aten::_upsample_nearest_exact{rank}d": (NEAREST_EXACT, rank) for rank in (1, 2, 3)},
    "aten::upsample_linear1d": (LINEAR, 1),
    "aten::upsample_bilinear2d": (LINEAR, 2),
    "aten::upsample_trilinear3d": (LINEAR, 3),
    "aten::upsample_bicubic2d": (CUBIC, 2),
}


def install() -> None:
    for name, form in _INTERPOLATIONS.items():
        replace_kernel(name, partial(_interpolate, name, form), smallest=smallest() // 4)
        name += "_backward"
        replace_kernel(name, partial(_interpolate_backward, name, form), smallest=smallest())
    for word, kind in ("reflection", REFLECT), ("replication", REPLICATE):
        for rank in (1, 2, 3):
            name = f"aten::{word}_pad{rank}d_backward"
            replace_kernel(name, partial(_pad_backward, name, (kind, rank)), smallest=smallest())


def samples() -> list[Any]:
    def resample(x: Any) -> Any:
        modes = "nearest", "nearest-exact", "bilinear", "bicubic"
        results = [functional.interpolate(x, (45, 70), mode=mode) for mode in modes]
        results += [functional.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate")]
        return *results, functional.interpolate(x[None], scale_factor=1.5, mode="trilinear", align_corners=True)

    return [(resample, [torch.randn(2, 16, 30, 36)])]


def _interpolation_axes(shape: Sizes, form: Sizes, outputs: Sizes, *rest: Any) -> list[Axis] | None:
    kind, rank = form
    align_corners, *scales = rest if kind in (LINEAR, CUBIC) else (False, *rest)
    if not len(shape) - 2 == len(outputs) == rank or tuple(shape[2:]) == outputs:
        return None
    # torch's own kernels differ on a scale that does not give a whole size.
    if any(scale is not None and scale * before != after for scale, before, after in zip(scales, shape[2:], outputs)):
        return None
    return [Axis(kind, *pair, align_corners=align_corners) for pair in zip(shape[2:], outputs)]


def _interpolate(name: str, form: Sizes, x: Any, *settings: Any) -> Any:
    return resampled(name, grid_of(x.shape, _interpolation_axes, form, *frozen(settings)), False, x, *settings)


def _interpolate_backward(
    name: str, form: Sizes, gradient: Any, outputs: list[int], shape: list[int], *rest: Any
) -> Any:
    grid = grid_of(tuple(shape), _interpolation_axes, form, tuple(outputs), *rest)
    return resampled(name, grid, True, gradient, outputs, shape, *rest)


def _padding_axes(shape: Sizes, form: Sizes, padding: Sizes) -> list[Axis] | None:
    kind, rank = form
    sides = list(zip(shape[-rank:], padding[-2::-2], padding[::-2]))
    if len(padding) != 2 * rank or min(padding) < 0 or (kind == REFLECT and any(max(pads) >= n for n, *pads in sides)):
        return None
    return [Axis(kind, inputs, before + inputs + after, before) for inputs, before, after in sides]


def _pad_backward(name: str, form: Sizes, gradient: Any, x: Any, padding: list[int]) -> Any:
    grid = grid_of(x.shape, _padding_axes, form, tuple(padding)) if is_planar(x) else None
    return resampled(name, grid, True, gradient, x, padding)
