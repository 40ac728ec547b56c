"""3 x 3 convolutions of stride 1 with a quarter of the multiplications."""

from __future__ import annotations

from typing import Any

import torch

from ..core.torch_internals import never_compiled
from . import native
from .calls import ordinary, ordinary_backward, replace
from .convolutions import Shape, channels_last, scratch, shape_of

FEWEST_TILES = 48  # each call transforms the weight, which only so many tiles pay for
FEWEST_CHANNELS = 32  # with fewer, the transforms cost what they save
SMALLEST = 1 << 24  # multiplications
_WIDEST, _GAP = 64, 16  # as in winograd.c: channels in a task, and floats between matrices


def install() -> None:
    replace("aten::convolution", _convolution)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _tiles(shape: Shape) -> int:
    return shape.images * _ceil(shape.out_height, 4) * _ceil(shape.out_width, 4)


def _is_channels_last(x: Any) -> bool | None:
    """Whether torch takes this for channels-last. None where that is not plain from the strides."""
    _, channels, height, width = x.shape
    if x.stride() == (channels * height * width, height * width, width, 1):
        return False
    return True if x.stride() == (channels * height * width, 1, width * channels, channels) and height > 1 else None


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or {groups, *stride, *dilation} != {1} or not ordinary(x, weight, bias):
        return NotImplemented
    shape = shape_of(x, len(weight), (3, 3), stride, padding, dilation) if weight.shape[2:] == (3, 3) else None
    if not (
        shape
        and weight.shape[1] == shape.channels
        and (bias is None or bias.shape == (shape.out_channels,))
        and shape.channels % 16 == shape.out_channels % 16 == 0
        and min(shape.channels, shape.out_channels) >= FEWEST_CHANNELS
        and FEWEST_TILES <= _tiles(shape) <= shape.pixels / 8
        and shape.pixels * weight.numel() >= SMALLEST
        and torch.backends.mkldnn.enabled
    ):
        return NotImplemented
    layouts = _is_channels_last(x), _is_channels_last(weight)
    if (None in layouts and True not in layouts) or native.load("winograd") is None:
        return NotImplemented
    return _Winograd.apply(x, weight, bias, shape, options, True in layouts)


class _Winograd(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, shape: Shape, options: Any, last: bool) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.call = shape, options, last
        out = _convolve(
            shape, channels_last(x), weight, 0, weight.stride(), None if bias is None else bias.contiguous()
        )
        return out if last else out.contiguous()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dout: Any) -> Any:
        x, weight = ctx.saved_tensors
        shape, options, last = ctx.call
        wanted = ctx.needs_input_grad[:3]
        if not ordinary_backward(dout, x, weight):
            found = torch.ops.aten.convolution_backward(dout, x, weight, [shape.out_channels], *options, wanted)
            return *found, None, None, None
        dx = dweight = dbias = None
        dout = channels_last(dout)
        if wanted[0]:
            dx = _input_gradient(shape, dout, weight)
            dx = dx if last else dx.contiguous()
        if wanted[1] or wanted[2]:
            dweight, dbias = _weight_gradients(shape, channels_last(x), dout)
        return dx, dweight if wanted[1] else None, dbias if wanted[2] else None, None, None, None


def _input_gradient(shape: Shape, dout: Any, weight: Any) -> Any:
    """A convolution of `dout` with the weight turned by half a circle."""
    back = Shape(shape.images, *shape[4:7], *shape[1:4], 3, 3, 1, 1, 2 - shape.pad_y, 2 - shape.pad_x, 1, 1)
    out, into, down, across = weight.stride()
    return _convolve(back, dout, weight, 2 * (down + across), (into, out, -down, -across), None)


def _weight_gradients(shape: Shape, x: Any, dout: Any) -> tuple[Any, Any]:
    threads, block = torch.get_num_threads(), 32
    tasks = _ceil(shape.channels, _WIDEST) * _ceil(shape.out_channels, _WIDEST)
    parts = max(1, min(threads if tasks < 4 else _ceil(4 * threads, tasks), _tiles(shape) // 16))
    dweight, dbias = x.new_empty(shape.out_channels, shape.channels, 3, 3), x.new_empty(shape.out_channels)
    partial = x.new_empty(parts * (dweight.numel() + shape.out_channels))
    room = scratch(x, 36 * ((2 * block + _WIDEST) * _WIDEST + 3 * _GAP))
    native.load("winograd").weight_gradient(tuple(shape), x, dout, dweight, dbias, partial, *room, block, parts)
    return dweight, dbias


def _convolve(shape: Shape, x: Any, weight: Any, origin: int, strides: tuple[int, ...], bias: Any) -> Any:
    threads, tiles, panels = torch.get_num_threads(), _tiles(shape), _ceil(shape.out_channels, _WIDEST)
    # Small blocks stay in the cache. Large ones read a weight that does not fit there less often.
    block = 12 if shape.channels * shape.out_channels <= 128 * 128 else 24
    groups = min(panels, _ceil(2 * threads, _ceil(tiles, block)))
    block = _ceil(tiles, max(_ceil(tiles, block), min(_ceil(threads, groups), tiles // 6)))
    filters = x.new_empty(36 * panels * _WIDEST * (shape.channels + 2))
    room = scratch(x, 36 * (block * (shape.channels + _WIDEST) + 2 * _GAP))
    out = torch.empty(shape.out_sizes, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    native.load("winograd").convolve(tuple(shape), x, weight, origin, strides, bias, out, filters, *room, block, groups)
    return out
