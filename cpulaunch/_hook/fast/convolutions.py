"""What the replacements of convolutions share: their sizes, and room for each thread."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Shape(NamedTuple):
    """As in convolutions.h."""

    images: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    out_channels: int
    kernel_height: int
    kernel_width: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    dilation_y: int
    dilation_x: int

    @property
    def taps(self) -> int:
        return self.kernel_height * self.kernel_width

    @property
    def out_sizes(self) -> tuple[int, int, int, int]:
        return self.images, self.out_channels, self.out_height, self.out_width

    @property
    def pixels(self) -> int:
        return self.images * self.out_height * self.out_width


def shape_of(x: Any, out_channels: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Shape | None:
    """None for arguments that are unusual or wrong."""
    if x.dim() != 4 or not all(len(pair) in (1, 2) for pair in (kernel, stride, padding, dilation)):
        return None
    ky, kx, sy, sx, py, px, dy, dx = (pair[end] for pair in (kernel, stride, padding, dilation) for end in (0, -1))
    if min(ky, kx, sy, sx, dy, dx, py + 1, px + 1, out_channels, x.numel()) < 1:
        return None
    images, channels, height, width = x.shape
    down, across = (height + 2 * py - dy * (ky - 1) - 1) // sy + 1, (width + 2 * px - dx * (kx - 1) - 1) // sx + 1
    if min(down, across) < 1:
        return None
    return Shape(images, height, width, channels, down, across, out_channels, ky, kx, sy, sx, py, px, dy, dx)


def channels_last(x: Any) -> Any:
    return x.contiguous(memory_format=torch.channels_last)


def scratch(like: Any, floats: int) -> tuple[Any, int]:
    """Room for each thread, and its size. Each starts at a cache line."""
    size = -(-floats // 16) * 16
    return like.new_empty(torch.get_num_threads() * size), size
