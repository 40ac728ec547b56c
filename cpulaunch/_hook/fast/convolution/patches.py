"""Channels-last convolutions whose filters do not overlap, as 1 x 1 filters do not, are plain matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def are_precise() -> bool:
    """A script may allow matrix products less precision, which says nothing of its convolutions."""
    try:
        return bool(torch.get_float32_matmul_precision() == "highest")
    except RuntimeError:  # it has set the precision of one backend
        return False


def _patches(x: Any, kernel: Sequence[int]) -> Any:
    """A view of images as [images, down, across, rows, columns, channels]."""
    images, channels, height, width = x.shape
    rows, columns = kernel
    return x.view(images, channels, height // rows, rows, width // columns, columns).permute(0, 2, 4, 3, 5, 1)


def _matrix(x: Any, kernel: Sequence[int] = (1, 1)) -> Any:
    """A row for each patch."""
    return _patches(x, kernel).reshape(-1, kernel[0] * kernel[1] * x.shape[1])


def _product(left: Any, right: Any, sizes: Sequence[int], kernel: Sequence[int] = (1, 1), bias: Any = None) -> Any:
    """The images whose `_matrix` is this product."""
    out = torch.empty(sizes, dtype=left.dtype, device=left.device, memory_format=torch.channels_last)
    patches = _patches(out, kernel)
    dense = patches if patches.is_contiguous() else patches.new_empty(patches.shape)
    # With `out`, autocast does not apply.
    if bias is None:
        torch.mm(left, right, out=dense.view(len(left), -1))
    else:
        torch.addmm(bias, left, right, out=dense.view(len(left), -1))
    if dense is not patches:
        patches.copy_(dense)
    return out


def convolve(x: Any, weight: Any, bias: Any, sizes: Sequence[int]) -> Any:
    kernel = weight.shape[2:]
    return _product(_matrix(x, kernel), _matrix(weight, kernel).t(), sizes, bias=bias)


def gradients(dout: Any, x: Any, weight: Any, wanted: Sequence[bool]) -> tuple[Any, Any, Any]:
    kernel, douts = weight.shape[2:], _matrix(dout)
    return (
        _product(douts, _matrix(weight, kernel), x.shape, kernel) if wanted[0] else None,
        _product(douts.t(), _matrix(x, kernel), weight.shape, kernel) if wanted[1] else None,
        douts.sum(0) if wanted[2] else None,
    )
