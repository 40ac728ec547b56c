"""The weight's gradient in depthwise convolutions. torch has a vectorized kernel only for filters up to 3 wide."""

from __future__ import annotations

from typing import Any

from . import native
from .calls import ordinary_backward, replace, torchs_own
from .convolutions import channels_last, scratch, shape_of

SMALLEST = 1 << 17  # multiplications
FEWEST_CHANNELS = 8
FEWEST_COLUMNS = 4  # of the filter
MOST_TAPS = 1024
_BAND = 1024  # output pixels in a task
_OPERATOR = "aten::convolution_backward"


def install() -> None:
    replace(_OPERATOR, _backward)


def _backward(dout: Any, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = options
    if groups < FEWEST_CHANNELS or transposed or not wanted[1] or not ordinary_backward(dout, x, weight):
        return NotImplemented
    if x.dim() != weight.dim() or weight.shape[:2] != (groups, 1) or weight.shape[-1] < FEWEST_COLUMNS:
        return NotImplemented
    images, douts, kernel = x, dout, weight.shape[2:]
    if x.dim() == 3:  # a sequence is an image of one row
        images, douts, kernel = x.unsqueeze(2), dout.unsqueeze(2), (1, *kernel)
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    shape = shape_of(images, groups, kernel, stride, padding, dilation)
    if not (
        shape
        and (shape.channels, *douts.shape) == (groups, *shape.out_sizes)
        and shape.taps <= MOST_TAPS
        and dout.numel() * shape.taps >= SMALLEST
        and native.load("depthwise")
    ):
        return NotImplemented
    dx = None
    if wanted[0]:
        dx = torchs_own(_OPERATOR)(dout, x, weight, bias_sizes, *options[:-1], [True, False, False])[0]
    rows = min(shape.out_height, max(1, _BAND // shape.out_width))
    down = rows * shape.stride_y + shape.kernel_height * shape.dilation_y
    across = shape.out_width * shape.stride_x + shape.kernel_width * shape.dilation_x
    room = scratch(x, (groups + 16) * (shape.taps + 1) + 16 * (down + rows) * across)
    dweight, dbias = weight.new_empty(weight.shape), weight.new_empty(groups)
    native.load("depthwise").weight_gradient(
        tuple(shape), channels_last(images), channels_last(douts), dweight, dbias, *room, rows
    )
    return dx, dweight, dbias if wanted[2] else None
