"""Convolutions and their gradients, in the layout that torch would give. Each pass takes the fastest of its methods."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..core import torch_internals as internals
from . import native, timing
from .operators import flags, replace_kernel, torchs_own

TOLERANCE = 2e-6  # Winograd's transforms round too
SMALLEST = 256  # elements of the input
SMALLEST_ALONE = 20481  # in a batch of 1; with fewer, torch does without oneDNN and is done before Python would be
_FORWARD, _BACKWARD = "aten::convolution", "aten::convolution_backward"
_MOST_TAPS = 4096  # their tables are on the stack
_MOST_ELEMENTS = 1 << 30  # offsets have 32 bits
_MOST_LAYERS = 4096

_layers: dict[tuple[Any, ...], _Layer | None] = {}


def install() -> None:
    _layers.clear()
    replace_kernel(_FORWARD, _forward, smallest=SMALLEST, smallest_alone=SMALLEST_ALONE)
    replace_kernel(_BACKWARD, _backward, argument=1, smallest=SMALLEST, smallest_alone=SMALLEST_ALONE)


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


class _Layer:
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
        self.shape = native.Convolution(len(x), channels, outputs, groups, last, *zip(*axes))
        self.unpadded_sequence = axes[1].taps == 1 and not axes[2].padding

        methods = []
        padded = prod(n + 2 * p + s for n, p, s in zip(wide, padding, stride))
        if (
            min(made) > 0
            and all(0 <= e < s for e, s in zip(extra, stride))
            and max(prod(kernel), prod(stride)) <= _MOST_TAPS
            and len(x) * max(channels, outputs) * padded < _MOST_ELEMENTS
        ):
            if depthwise:
                methods = ["depthwise"] if prod(spans) <= _MOST_TAPS and prod(stride) <= 16 else []
            elif not last:
                methods = ["direct"]
            tiles, tile = _winograd_tiles(axes)
            if tiles and groups == 1 and min(channels, outputs) >= 8:
                pays = len(x) * tiles >= 8 and 2 * prod(narrow) >= tiles * tile and min(channels, outputs) >= 16
                methods = ["winograd", *methods] if pays else [*methods, "torch", "winograd"]
        self.methods = tuple(dict.fromkeys(each for each in [*methods, "torch"] if _is_on(each)))
        self.exact_methods = tuple(each for each in self.methods if each != "winograd")

    def choose(self, step: str, methods: tuple[str, ...], ours: Callable[[str], Any], own: Callable[[], Any]) -> str:
        def candidates() -> timing.Candidates:
            return {method: own if method == "torch" else partial(ours, method) for method in methods}

        return timing.choose("convolution", (step, methods, self.key), candidates)

    def dense(self, x: Any) -> Any:
        return x.contiguous(memory_format=self.layout)

    def empty(self, sizes: Sequence[int]) -> Any:
        return torch.empty(sizes, dtype=torch.float32, device="cpu", memory_format=self.layout)

    def convolve(self, backward: bool, x: Any, weight: Any, bias: Any, sizes: Sequence[int], method: str) -> Any:
        """None if Winograd's method meets a value that is not finite."""
        out = self.empty(sizes)
        arguments = self.shape, self.transposed != backward, self.dense(x), weight.contiguous(), bias, out
        return out if _run("convolve", method, arguments) else None

    def weight_gradient(self, dout: Any, x: Any, weight: Any, dx: Any, method: str) -> Any:
        """The depthwise method fills `dx` too, unless that is None."""
        dweight = weight.new_empty(weight.shape)
        pair = (self.dense(dout), self.dense(x)) if self.transposed else (self.dense(x), self.dense(dout))
        rest = (weight.contiguous(), dx) if method == "depthwise" else ()
        return self.dense(dweight) if _run("weight_gradient", method, (self.shape, *pair, dweight, *rest)) else None


def _is_on(method: str) -> bool:
    return method == "torch" or ("channels_last" if method == "direct" else f"fast_{method}") in flags


def _run(kernel: str, method: str, arguments: tuple[Any, ...]) -> bool:
    finite = (ctypes.c_int64 * 1)(1)
    getattr(native, f"{kernel}_{method}")(*arguments, *[finite] * (method == "winograd"))
    return bool(finite[0])


def _layer_of(x: Any, weight: Any, options: Sequence[Any]) -> _Layer | None:
    """None for a call that is left to torch, as are all in a script that switches oneDNN off."""
    if not (x.dtype is weight.dtype is torch.float32 and torch.backends.mkldnn.enabled):
        return None
    stride, padding, dilation, transposed, extra, groups = options
    sizes = (*stride,), (*padding,), (*dilation,), transposed, (*extra,), groups
    key = x.shape, x.stride(), weight.shape, weight.stride(), sizes, torch.get_num_threads()
    if key not in _layers:
        if len(_layers) >= _MOST_LAYERS:
            _layers.clear()
        layout = _layout_of(x, weight, options)
        layer = _Layer(x, weight, options, layout) if layout else None
        _layers[key] = layer if layer and layer.methods != ("torch",) else None
    return _layers.get(key)


def _layout_of(x: Any, weight: Any, options: Sequence[Any]) -> Any:
    """The layout of torch's results. None if it would refuse these arguments."""
    if x.dim() not in (3, 4, 5) or not (x.numel() and weight.numel()):
        return None
    try:
        backend = internals.resolve(internals.CONVOLUTION_BACKEND)(x, weight, None, *options)
    except RuntimeError:
        return None
    if x.dim() > 3:
        return internals.resolve(internals.CONVOLUTION_LAYOUT)(x, weight, backend)
    # torch makes a sequence contiguous, and then sees an image of one row.
    layout = internals.resolve(internals.CONVOLUTION_LAYOUT)(x.contiguous().unsqueeze(2), weight.unsqueeze(2), backend)
    return layout if layout is torch.contiguous_format else None


def _is_learned(weight: Any) -> bool:
    """Whether this is a trainable filter that is neither masked nor constant, so that nobody counts on exact sums.

    A weight that is computed from others needs a gradient only outside no_grad, and so never counts.
    """
    is_view = internals.resolve(internals.IS_VIEW)
    return weight.requires_grad and weight.is_leaf and not is_view(weight) and _looks_random(weight)


def _looks_random(weight: Any) -> bool:
    taps = set(weight.detach()[0, 0].flatten().tolist())
    return 0 not in taps and len(taps) > 2


def _forward(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    layer = _layer_of(x, weight, options)
    if layer is None or not (bias is None or (bias.dtype is torch.float32 and bias.shape == layer.out_shape[1:2])):
        return NotImplemented
    winograd = "winograd" in layer.methods and _is_learned(weight)
    if winograd and layer.unpadded_sequence:  # a script that has put zeros in front wants a causal filter
        winograd = bool(x.detach()[(0, slice(None), *[0] * (x.dim() - 2))].any())
    methods = layer.methods if winograd else layer.exact_methods
    ours = partial(layer.convolve, False, x, weight, None if bias is None else bias.contiguous(), layer.out_shape)
    method = layer.choose("forward", methods, ours, lambda: torchs_own(_FORWARD)(x, weight, bias, *options))
    out = None if method == "torch" else ours(method)
    return NotImplemented if out is None else out


def _backward(dout: Any, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    *options, wanted = options  # type: ignore[assignment]
    layer = _layer_of(x, weight, options)
    if layer is None or dout.dtype is not torch.float32 or dout.shape != layer.out_shape:
        return NotImplemented
    winograd = "winograd" in layer.methods and wanted[1] and _looks_random(weight)
    methods, dout = layer.methods if winograd else layer.exact_methods, layer.dense(dout)

    def own(*mask: bool) -> Any:
        return torchs_own(_BACKWARD)(dout, x, weight, bias_sizes, *options, mask)

    dx = dweight = dbias = None
    if wanted[1]:
        both = wanted[0] and methods[0] == "depthwise" and not layer.transposed
        dx = layer.empty(x.shape) if both else None
        ours = partial(layer.weight_gradient, dout, x, weight, dx)
        method = layer.choose("both" if both else "weight", methods, ours, partial(own, both, True, False))
        dx, dweight = (None, None) if method == "torch" else (dx, ours(method))
    if wanted[0] and dx is None:
        ours = partial(layer.convolve, True, dout, weight, None, x.shape)
        method = layer.choose("input", methods, ours, partial(own, True, False, False))
        dx = None if method == "torch" else ours(method)
    if dx is None and dweight is None:
        return NotImplemented
    if wanted[0] and dx is None:
        dx = own(True, False, False)[0]
    if wanted[1] and dweight is None:
        _, dweight, dbias = own(False, True, wanted[2])
    elif wanted[2]:
        dbias = dout.sum((0, *range(2, dout.dim())))
    return dx, dweight, dbias


def samples() -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    def sample(function: Any, x: Any, *weight: int, **options: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return partial(function, **options), (x, torch.randn(weight), torch.randn(weight[0]))

    images = torch.randn(2, 16, 9, 11)
    last = images.contiguous(memory_format=torch.channels_last)
    return [
        sample(functional.conv1d, torch.randn(2, 5, 300), 7, 5, 5, padding=2),
        sample(functional.conv1d, torch.randn(2, 16, 50), 16, 16, 9, padding=4),
        sample(functional.conv2d, images, 9, 16, 3, 3, stride=2, padding=1),
        sample(functional.conv_transpose2d, images, 16, 16, 2, 2, stride=2),
        sample(functional.conv2d, images, 16, 1, 5, 5, stride=2, padding=2, groups=16),
        sample(functional.conv2d, last, 16, 1, 3, 3, groups=16),
        sample(functional.conv2d, last, 20, 16, 3, 3, padding=1),
        sample(functional.conv3d, torch.randn(2, 16, 4, 8, 8), 16, 16, 3, 3, 3, padding=1),
    ]
