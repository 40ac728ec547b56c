"""What follows from a call's sizes and strides: the layout of its results, and the methods that suit it."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import torch

from ...core import torch_dispatcher as dispatcher
from ...core import torch_internals as internals
from .. import native
from ..operators import flags

_MOST_TAPS = 4096  # their tables are on the stack
_MOST_ELEMENTS = 1 << 30  # offsets have 32 bits
_MOST_LAYERS = 4096
_FLAGS = {"winograd": "fast_winograd", "depthwise": "fast_depthwise"}

known: dict[tuple[Any, ...], Layer | None] = {}


class _Axis(NamedTuple):
    """In the order of native/convolution.h."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """A last axis that the filter does not cross is a dilation of the one before it. That makes rows longer."""
    if len(axes) < 2 or axes[-1][2:5] != (1, 1, 0) or axes[-2].stride > 1:
        return axes
    width, (inputs, outputs, taps, _, padding, dilation) = axes[-1].inputs, axes[-2]
    return _merged([*axes[:-2], _Axis(inputs * width, outputs * width, taps, 1, padding * width, dilation * width)])


def _winograd_tiles(axes: list[_Axis]) -> tuple[int, int]:
    """The tiles of an image, and the outputs of a tile. Zeros where the method does not apply."""
    planes, rows, columns = axes
    if {planes.stride, rows.stride, columns.stride, planes.dilation} == {1} and planes.taps < 8:
        if rows.taps == columns.taps == 3 and rows.dilation == columns.dilation == 1:
            return planes.outputs * ceil(rows.outputs / 4) * ceil(columns.outputs / 4), 16
        # More padding makes a causal filter, where no rounding error may come from the future.
        centred = 2 * columns.padding <= (columns.taps - 1) * columns.dilation + 1
        if planes[:5] == rows[:5] == _Axis(1, 1)[:5] and 3 <= columns.taps < 64 and centred:
            return ceil(columns.outputs / (4 * columns.dilation)) * columns.dilation, 4
    return 0, 0


class Layer:
    """The sizes of a call, and the methods that suit them with the fixed choice first."""

    def __init__(self, x: Any, weight: Any, options: Sequence[Any], layout: Any) -> None:
        dims = x.dim() - 2
        stride, padding, dilation, extra = ([*options[i]] * (dims // len(options[i])) for i in (0, 1, 2, 4))
        self.transposed, groups, self.layout = options[3], options[5], layout
        kernel, sizes = weight.shape[2:], x.shape[2:]
        spans = [step * (taps - 1) + 1 for taps, step in zip(kernel, dilation)]
        if self.transposed:  # the gradient of a convolution from its output to its input
            made = [(n - 1) * s + k - 2 * p + e for n, s, k, p, e in zip(sizes, stride, spans, padding, extra)]
        else:
            made = [(n + 2 * p - k) // s + 1 for n, s, k, p in zip(sizes, stride, spans, padding)]
        wide, narrow = (made, sizes) if self.transposed else (sizes, made)
        channels, outputs, last = weight.shape[1] * groups, len(weight), layout is not torch.contiguous_format
        self.out_shape = (len(x), channels if self.transposed else outputs, *made)
        self.key = (len(x), channels, outputs, groups, last, self.transposed, *sizes, *kernel, *stride, *dilation)

        axes = [_Axis(*each) for each in zip(wide, narrow, kernel, stride, padding, dilation)]
        depthwise = channels == outputs == groups > 1
        axes = [_Axis(1, 1), _Axis(1, 1), *(axes if depthwise else _merged(axes))][-3:]
        # The direct method is for planar images, and takes others as copies.
        planar, given = (native.Convolution(len(x), channels, outputs, groups, each, *zip(*axes)) for each in (0, last))
        self.ways = {
            "direct": (planar, torch.contiguous_format),
            "depthwise": (given, layout),
            "winograd": (given, layout),
        }
        self.unpadded_sequence = axes[1].taps == 1 and not axes[2].padding

        methods = []
        padded = prod(n + 2 * p + s for n, p, s in zip(wide, padding, stride))
        # Our transposed pass gives every pixel every tap. With a filter as wide as the input, nearly all are padding.
        self.mostly_padding = prod(wide) > 3 * prod(narrow) * prod(stride)
        if (
            min(made) > 0
            and not (self.transposed and self.mostly_padding)
            and all(0 <= e < s for e, s in zip(extra, stride))
            and max(prod(kernel), prod(stride)) <= _MOST_TAPS
            and len(x) * max(channels, outputs) * padded < _MOST_ELEMENTS
        ):
            if depthwise:
                methods = ["depthwise"] if prod(spans) <= _MOST_TAPS and prod(stride) <= 16 else []
            elif last:
                tiled = all(a.taps == a.stride and a.inputs == a.taps * a.outputs and not a.padding for a in axes)
                plain = dims == 2 and groups == 1 and not self.transposed and spans == [*kernel]
                methods = ["torch", *["patches"] * (tiled and plain), "direct"]
            else:
                methods = ["direct"]
            tiles, tile = _winograd_tiles(axes)
            if tiles and groups == 1 and min(channels, outputs) >= 8:
                pays = len(x) * tiles >= 8 and 2 * prod(narrow) >= tiles * tile and min(channels, outputs) >= 16
                methods = ["winograd", *methods] if pays else [*methods, "torch", "winograd"]
        self.methods = tuple(dict.fromkeys(each for each in [*methods, "torch"] if _is_on(each)))
        self.exact_methods = tuple(each for each in self.methods if each != "winograd")
        # With few channels, or where padding is most of its work, torch may be faster for the input's gradient alone.
        few = (outputs if self.transposed else channels) < 8 * groups
        self.narrow = few or prod(wide) > 2 * prod(narrow) * prod(stride)


def _is_on(method: str) -> bool:
    return method == "torch" or _FLAGS.get(method, "channels_last") in flags


def layer_of(x: Any, weight: Any, options: Sequence[Any]) -> Layer | None:
    """None for a call that is left to torch, as are all in a script that switches oneDNN off."""
    if not (x.dtype is weight.dtype is torch.float32 and torch.backends.mkldnn.enabled):
        return None
    stride, padding, dilation, transposed, extra, groups = options
    sizes = (*stride,), (*padding,), (*dilation,), transposed, (*extra,), groups
    key = x.shape, x.stride(), weight.shape, weight.stride(), sizes, torch.get_num_threads()
    if key not in known:
        if len(known) >= _MOST_LAYERS:
            known.clear()
        layout = _layout_of(x, weight, options)
        layer = Layer(x, weight, options, layout) if layout else None
        known[key] = layer if layer and layer.methods != ("torch",) else None
    return known.get(key)


def _layout_of(x: Any, weight: Any, options: Sequence[Any]) -> Any:
    """The layout of torch's results. None if it would refuse these arguments."""
    if x.dim() not in (3, 4, 5) or not (x.numel() and weight.numel()):
        return None
    try:
        backend = internals.resolve(dispatcher.CONVOLUTION_BACKEND)(x, weight, None, *options)
    except RuntimeError:
        return None
    if x.dim() > 3:
        return internals.resolve(dispatcher.CONVOLUTION_LAYOUT)(x, weight, backend)
    # torch makes a sequence contiguous, and then sees an image of one row.
    layout = internals.resolve(dispatcher.CONVOLUTION_LAYOUT)(x.contiguous().unsqueeze(2), weight.unsqueeze(2), backend)
    return layout if layout is torch.contiguous_format else None
