"""Convolutions and their gradients, in the layout that torch would give. Each pass takes the fastest of its methods."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ...core import torch_dispatcher as dispatcher
from ...core import torch_internals as internals
from .. import native, timing
from ..operators import replace_kernel, torchs_own
from . import patches
from .layers import Layer, known, layer_of

TOLERANCE = 2e-6  # Winograd's transforms round too
SMALLEST = 256  # elements of the input
SMALLEST_ALONE = 20481  # in a batch of 1; with fewer, torch does without oneDNN and is done before Python would be
_FORWARD, _BACKWARD = "aten::convolution", "aten::convolution_backward"
_MIXED = "direct weight"  # a backward pass that leaves the input's gradient to torch


def install() -> None:
    known.clear()
    replace_kernel(_FORWARD, _forward, smallest=SMALLEST, smallest_alone=SMALLEST_ALONE)
    replace_kernel(_BACKWARD, _backward, argument=1, smallest=SMALLEST, smallest_alone=SMALLEST_ALONE)


def _is_learned(weight: Any) -> bool:
    """Whether this is a trainable filter that is neither masked nor constant, so that nobody counts on exact sums.

    A weight that is computed from others needs a gradient only outside no_grad, and so never counts.
    """
    is_view = internals.resolve(dispatcher.IS_VIEW)
    return weight.requires_grad and weight.is_leaf and not is_view(weight) and _looks_random(weight)


def _looks_random(weight: Any) -> bool:
    taps = set(weight.detach()[0, 0].flatten().tolist())
    return 0 not in taps and len(taps) > 2


def _forward(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    layer = layer_of(x, weight, options)
    if layer is None or not (bias is None or (bias.dtype is torch.float32 and bias.shape == layer.out_shape[1:2])):
        return NotImplemented
    winograd = "winograd" in layer.methods and _is_learned(weight)
    if winograd and layer.unpadded_sequence:  # a script that has put zeros in front wants a causal filter
        winograd = bool(x.detach()[(0, slice(None), *[0] * (x.dim() - 2))].any())

    def run(method: str) -> Any:
        if method == "torch":
            return torchs_own(_FORWARD)(x, weight, bias, *options)
        if method == "patches":
            return patches.convolve(x, weight, bias, layer.out_shape)
        return _convolve(layer, method, layer.transposed, x, weight, bias, layer.out_shape)

    return _fastest(run, "forward", layer, layer.methods if winograd else layer.exact_methods)


def _backward(dout: Any, x: Any, weight: Any, bias_sizes: Any, *rest: Any) -> Any:
    options, wanted = rest[:-1], rest[-1]
    layer = layer_of(x, weight, options)
    if layer is None or dout.dtype is not torch.float32 or dout.shape != layer.out_shape:
        return NotImplemented
    winograd = "winograd" in layer.methods and wanted[1] and _looks_random(weight)
    methods = layer.methods if winograd else layer.exact_methods
    if layer.mostly_padding and wanted[0]:
        methods = (_MIXED, "torch") if wanted[1] and methods[0] == "direct" else ("torch",)
    elif layer.narrow and wanted[0] and wanted[1] and methods[0] == "direct":
        methods += (_MIXED,)

    def run(method: str) -> Any:
        if method == "torch":
            return torchs_own(_BACKWARD)(dout, x, weight, bias_sizes, *rest)
        if method == "patches":
            return patches.gradients(dout, x, weight, wanted)
        if method == _MIXED:
            dx = torchs_own(_BACKWARD)(dout, x, weight, bias_sizes, *options, (True, False, False))[0]
            return dx, *_gradients(layer, "direct", dout, x, weight, (False, *wanted[1:]))[1:]
        return _gradients(layer, method, dout, x, weight, wanted)

    return _fastest(run, (wanted[0], wanted[1]), layer, methods)


def _fastest(run: Callable[[str], Any], step: object, layer: Layer, methods: tuple[str, ...]) -> Any:
    if "patches" in methods and not patches.are_precise():
        methods = tuple(each for each in methods if each != "patches")
    method = timing.choose("convolution", (step, methods, layer.key), lambda: {m: partial(run, m) for m in methods})
    return NotImplemented if method == "torch" else run(method)


def _convolve(layer: Layer, method: str, transposed: bool, x: Any, weight: Any, bias: Any, sizes: Sequence[int]) -> Any:
    shape, layout = layer.ways[method]
    out = torch.empty(sizes, dtype=torch.float32, device=x.device, memory_format=layout)
    inputs = x.contiguous(memory_format=layout), weight.contiguous(), None if bias is None else bias.contiguous()
    if not _is_right("convolve", method, shape, transposed, *inputs, out):
        return NotImplemented
    return out if layout is layer.layout else out.contiguous(memory_format=layer.layout)


def _gradients(layer: Layer, method: str, dout: Any, x: Any, weight: Any, wanted: Sequence[bool]) -> Any:
    shape, layout = layer.ways[method]
    dout, dx, dweight = dout.contiguous(memory_format=layout), None, None
    if wanted[1]:
        x, dweight = x.contiguous(memory_format=layout), torch.empty_like(weight, memory_format=torch.contiguous_format)
        if wanted[0] and method == "depthwise" and not layer.transposed:
            dx = torch.empty_like(x, memory_format=layout)
        pair = (dout, x) if layer.transposed else (x, dout)
        both = (weight.contiguous(), dx) if method == "depthwise" else ()
        if not _is_right("weight_gradient", method, shape, *pair, dweight, *both):
            return NotImplemented
        if layer.layout is not torch.contiguous_format:
            dweight = dweight.contiguous(memory_format=layer.layout)
    if wanted[0] and dx is None:
        dx = _convolve(layer, method, not layer.transposed, dout, weight, None, x.shape)
    return dx if dx is NotImplemented else (dx, dweight, dout.sum((0, *range(2, dout.dim()))) if wanted[2] else None)


def _is_right(kernel: str, method: str, *arguments: Any) -> bool:
    """Runs a kernel. Winograd's method would spread a value that is not finite, so that call is left to torch."""
    function = getattr(native, f"{kernel}_{method}")
    if method != "winograd":
        return not function(*arguments)
    function(*arguments, finite := (ctypes.c_int64 * 1)())
    return bool(finite[0])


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
