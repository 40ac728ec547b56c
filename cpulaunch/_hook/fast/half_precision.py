"""Computes bf16 and fp16 products, convolutions, attention and RNNs in fp32, where torch has no instructions for them.

torch's fallbacks are up to 30 times slower. Tensors keep their types, and a widened copy lasts for one call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch

from ..core.tensors import map_tensors, tensors_in
from ..defaults import precision
from .operators import ordinary, replace_composite, replace_kernel

_PRODUCTS = {"mm": 1, "bmm": 1, "addmm": 2, "baddbmm": 2, "addbmm": 2}  # with the place of the right matrix
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_SMALLEST = 64  # elements of a weight
_FEWEST_PRODUCTS = 1 << 15  # fewer take torch less time than Python takes us
_FEWEST_ROWS = 4  # torch is as fast for fewer, with a linear layer's weights
_SMALL_STATE = 256  # up to which an RNN's time goes to its many calls, so that fp32 wins on any processor
_ALL = (torch.float32, torch.bfloat16, torch.float16)  # the first under autocast
PIECE = 1 << 21  # widened elements for each thread, beyond which a product is made in pieces


def _lacking() -> list[Any]:
    return [getattr(torch, name) for name in ("bfloat16", "float16") if not precision.has_instructions(name)]


def install() -> None:
    dtypes, precision.mended = _lacking(), True
    for cell, overload in product(("lstm", "gru", "rnn_tanh", "rnn_relu"), ("input", "data")):
        recurrent = partial(_recurrent, cell, overload, dtypes)
        replace_composite(f"aten::{cell}.{overload}", recurrent, smallest=_SMALLEST, dtypes=_ALL)
    if not dtypes:
        return
    offer = partial(replace_kernel, smallest=_SMALLEST, dtypes=dtypes)
    for name, place in _PRODUCTS.items():
        for overload in (name, f"{name}.out"):  # compiled code calls the second
            offer(f"aten::{overload}", partial(_product, name), argument=place)
        if place == 2:
            offer(f"aten::{name}_", partial(_in_place, name), argument=place)
    offer("aten::convolution", partial(_in_fp32, torch.ops.aten.convolution.default))
    offer("aten::convolution_backward", partial(_in_fp32, torch.ops.aten.convolution_backward.default), argument=1)
    offer(f"aten::{_ATTENTION}", _attention)
    offer(f"aten::{_ATTENTION}_backward", _attention_backward)


def _floats(arguments: Any) -> list[Any]:
    return [x for x in tensors_in(arguments) if x.is_floating_point()]


def _cast(value: Any, dtype: Any) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def _in_fp32(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Through the dispatcher, so that the other families get the call. Mixed types are left to torch's errors."""
    dtype = arguments[0].dtype
    if any(x.dtype is not dtype for x in _floats(arguments)):
        return NotImplemented
    return _cast(operator(*_cast(arguments, torch.float32)), dtype)


def _product(name: str, *tensors: Any, out: Any = None, **scalars: Any) -> Any:
    *added, a, b = tensors
    if not (a.dim() == b.dim() == 2 + ("bmm" in name) and a.shape[-1] == b.shape[-2]):
        return NotImplemented
    rows, columns = a.shape[-2], b.shape[-1]
    shape = (len(a), rows, columns) if name in ("bmm", "baddbmm") else (rows, columns)
    if (
        a.numel() * columns < _FEWEST_PRODUCTS
        or (rows < _FEWEST_ROWS and b.stride(-2) == 1)
        or any(x.dtype is not b.dtype for x in tensors)
        or (out is not None and (out.dtype, out.shape) != (b.dtype, shape))
    ):
        return NotImplemented
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        room = PIECE * torch.get_num_threads()
        if a.dim() == 2 and out is None and a.numel() + b.numel() + rows * columns > room:
            return _in_pieces(room, a, b, *(x.expand(shape) for x in added), **scalars)
        wide = getattr(torch, name)(*[x.float() for x in tensors], **scalars)
    return wide.to(b.dtype) if out is None else out.copy_(wide)


def _in_place(name: str, added: Any, a: Any, b: Any, **scalars: Any) -> Any:
    return _product(name, added, a, b, out=added, **scalars)


def _in_pieces(room: int, a: Any, b: Any, added: Any = None, beta: Any = 1, alpha: Any = 1) -> Any:
    """A language model's last layer would take gigabytes whole, and pieces stay in the cache."""
    whole = len(a), b.shape[1], len(b)
    sizes = list(whole)
    while sizes[0] * sizes[1] + (sizes[0] + sizes[1]) * sizes[2] > room:
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    rows, columns, depths = ([slice(at, at + size) for at in range(0, end, size)] for end, size in zip(whole, sizes))
    out = a.new_empty(whole[:2])
    for i, j in product(rows, columns):
        wide = None if added is None else added[i, j].float()
        for k in depths:
            factors = a[i, k].float(), b[k, j].float()
            scalars = {"beta": 1 if k.start else beta, "alpha": alpha}
            wide = torch.mm(*factors) if wide is None else torch.addmm(wide, *factors, **scalars)
        out[i, j] = wide
    return out


def _attention(q: Any, k: Any, v: Any, *more: Any, **options: Any) -> Any:
    if not q.dtype is k.dtype is v.dtype:
        return NotImplemented
    forward = getattr(torch.ops.aten, _ATTENTION)
    out, logsumexp = forward(q.float(), k.float(), v.float(), *more, **_cast(options, torch.float32))
    return out.to(q.dtype), logsumexp


def _attention_backward(*arguments: Any, **options: Any) -> Any:
    backward = getattr(torch.ops.aten, f"{_ATTENTION}_backward")
    return _cast(backward(*_cast(arguments, torch.float32), **_cast(options, torch.float32)), arguments[0].dtype)


def _recurrent(cell: str, overload: str, lacking: list[Any], /, *arguments: Any) -> Any:
    """As a whole, since each step would widen the weights again. So their copy lasts until the backward pass."""
    cast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if cast else arguments[0].dtype
    if dtype is torch.float32:
        return NotImplemented
    tensors, in_onednn = _floats(arguments), (cell, overload) == ("lstm", "input")
    if dtype not in lacking and (in_onednn or tensors[1].shape[-1] > _SMALL_STATE):
        return NotImplemented
    allowed = (dtype, torch.float32) if cast else (dtype,)
    with torch.autocast("cpu", enabled=False):
        if not all(x.dtype in allowed and ordinary(x, dtype=x.dtype) for x in tensors):
            return NotImplemented
        if not (in_onednn or cell.startswith("rnn")):  # torch's gates take the type of the state that they update
            dtype = _floats(arguments[1 + (overload == "data")])[-1].dtype
        return _cast(getattr(getattr(torch.ops.aten, cell), overload)(*_cast(arguments, torch.float32)), dtype)


def samples() -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    def narrowed(function: Callable[..., Any], dtype: Any, *inputs: Any) -> Any:
        return function(*(x.to(dtype) if x.dtype is torch.float32 else x for x in inputs))

    def gru(x: Any, h: Any, *weights: Any) -> Any:
        return torch.gru(x, h, weights, False, 1, 0.0, True, False, False)

    calls: list[Any] = [
        (torch.nn.functional.linear, [(32, 33), (34, 33), (34,)]),
        (torch.bmm, [(2, 16, 33), (2, 33, 34)]),
        (torch.conv2d, [(2, 3, 6, 6), (4, 3, 3, 3), (4,)]),
        (partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True), [(1, 2, 7, 8)] * 3),
        (gru, [(4, 2, 8), (1, 2, 4), (12, 8), (12, 4)]),
    ]
    return [
        (partial(narrowed, function, dtype), tuple(torch.randn(shape) / 2 for shape in shapes))
        for dtype in _lacking()
        for function, shapes in calls
    ]
