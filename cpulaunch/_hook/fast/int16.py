"""--int16: large fp32 products from block-scaled 16-bit integers, which multiply faster. Tensors stay fp32."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

from ..core.notices import notices
from . import native, timing
from .operators import replace_kernel, torchs_own

TOLERANCE = 3e-4
_PRODUCTS = {"mm": 1, "bmm": 1, "addmm": 2, "baddbmm": 2}  # with the place of the right matrix
# Below these, rounding and Python cost more than integers save. The first is per element of operands and result.
LEAST_REUSE, FEWEST_PRODUCTS = 44, 1 << 24
FEWEST_PIXELS = 128  # of a convolution, whose weights are rounded again for each image


def install() -> None:
    if not native.has_wide_vectors():
        return notices.tell("--int16 has no effect: it needs AVX2 or AVX-512, and torch uses neither here")
    plan_of.cache_clear()
    for name, place in _PRODUCTS.items():
        for operator in (f"aten::{name}", f"aten::{name}.out"):  # compiled code calls the second
            replace_kernel(operator, partial(_product, operator), argument=place, smallest=LEAST_REUSE**2)
    replace_kernel("aten::convolution", _convolution, argument=0, smallest=LEAST_REUSE * FEWEST_PIXELS)
    replace_kernel(
        "aten::convolution_backward", _convolution_backward, argument=1, smallest=LEAST_REUSE * FEWEST_PIXELS
    )


class _Plan(NamedTuple):
    out_shape: tuple[int, ...]
    copies: tuple[bool, ...]  # for each tensor, whether C needs it contiguous
    for_c: Any
    key: tuple[Any, ...]


@lru_cache(4096)
def plan_of(dims: int, *tensors: tuple[Any, Any, Any]) -> _Plan | None:
    """Each tensor is its shape, strides and type. Cached, since a call finds Python's own memory cold."""
    *added, a, b = (shape for shape, _, _ in tensors)
    if not (len(a) == len(b) == dims and (*a[:-2], a[-1]) == b[:-1]):
        return None
    shape = (*a[:-1], b[-1])
    if (
        prod(shape) * a[-1] < max(FEWEST_PRODUCTS, LEAST_REUSE * (prod(a) + prod(b) + prod(shape)), 1)
        or any(dtype is not torch.float32 for _, _, dtype in tensors)
        or any(len(x) > dims or x[-1:] != shape[-1:] for x in added)
        or any(n not in (1, m) for x in added for n, m in zip(x[::-1], shape[::-1]))
    ):
        return None
    copies = (*(each[-1] != 1 for _, each, _ in tensors[:-2]), *(1 not in each[-2:] for _, each, _ in tensors[-2:]))
    laid = [torch.empty(x, device="meta").stride() if copy else steps for (x, steps, _), copy in zip(tensors, copies)]
    spread = [[step * (size > 1) for size, step in zip(x, steps)] for x, steps in zip(added, laid)]
    *bias, left, (batch, channel, line) = ((0, 0, *steps)[-3:] for steps in (*spread, *laid[-2:]))
    for_c = native.Int16Shape(*(1, *shape)[-3:], a[-1], left, (batch, line, channel), *bias)
    return _Plan(shape, copies, for_c, (*shape, a[-1], f"{left[2] == 1} {channel == 1}"))


def _product(operator: str, *tensors: Any, **options: Any) -> Any:
    plan, out = plan_of(2 + ("bmm" in operator), *[(x.shape, x.stride(), x.dtype) for x in tensors]), options.get("out")
    if not plan or options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
        return NotImplemented
    if out is not None and not _is_free(out, plan.out_shape, tensors):
        return NotImplemented
    run = partial(_multiply, plan, tensors, out)

    def candidates() -> timing.Candidates:
        return {"int16": run, "torch": partial(torchs_own(operator), *tensors, **options)}

    return run() if timing.choose("int16", plan.key, candidates) == "int16" else NotImplemented


def _is_free(out: Any, shape: tuple[int, ...], inputs: tuple[Any, ...]) -> bool:
    """Whether C can fill it, and torch fill it again if C gives up."""
    fits = (out.dtype, out.shape) == (torch.float32, shape) and out.is_contiguous()
    return fits and out.untyped_storage().data_ptr() not in [x.untyped_storage().data_ptr() for x in inputs]


def _multiply(plan: _Plan, tensors: tuple[Any, ...], out: Any) -> Any:
    *added, a, b = [x.contiguous() if copy else x for x, copy in zip(tensors, plan.copies)]
    out = a.new_empty(plan.out_shape) if out is None else out
    return out if native.int16_product(plan.for_c, a, b, added[0] if added else None, out) else NotImplemented


def _is_pointwise(x: Any, weight: Any, options: tuple[Any, ...]) -> bool:
    """Only those are plain products. For larger filters Winograd's method in fp32 saves more."""
    stride, padding, dilation, transposed, _, groups = options
    return (
        x.dim() == weight.dim() > 2
        and {groups, *stride, *dilation, *weight.shape[2:], *weight.stride()[1:]} == {1}
        and not (transposed or any(padding))
        and (x.dtype, x.shape[1]) == (weight.dtype, weight.shape[1])
        and x.is_contiguous()
        and prod(x.shape[2:]) >= FEWEST_PIXELS
    )


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    if not _is_pointwise(x, weight, options) or (
        bias is not None and (bias.dtype, bias.shape) != (x.dtype, weight.shape[:1])
    ):
        return NotImplemented
    out = _product("aten::bmm", weight.flatten(1).expand(len(x), -1, -1), x.flatten(2))
    if out is NotImplemented:
        return out
    return (out if bias is None else out.add_(bias[:, None])).unflatten(2, x.shape[2:])


def _convolution_backward(gradient: Any, x: Any, weight: Any, bias_sizes: Any, *rest: Any) -> Any:
    options, (for_x, for_weight, for_bias) = rest[:-1], rest[-1]
    if not (for_x and _is_pointwise(x, weight, options) and gradient.shape == (len(x), len(weight), *x.shape[2:])):
        return NotImplemented
    gradient = gradient.flatten(2)
    dx = _product("aten::bmm", weight.flatten(1).T.expand(len(x), -1, -1), gradient)
    if dx is NotImplemented:
        return dx
    dweight = None
    if for_weight:
        each = x.new_empty(len(x), *weight.shape[:2])  # given as `out`, which autocast leaves alone
        dweight = torch.bmm(gradient, x.flatten(2).mT, out=each).sum(0).view_as(weight)
    return dx.view_as(x), dweight, gradient.sum((0, 2)) if for_bias else None


def samples() -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """With their gradients they have each layout, whole and partial tiles, and more than one block."""
    calls: list[Any] = [
        (torch.nn.functional.linear, [(250, 300), (229, 300), (229,)]),
        (torch.conv2d, [(4, 150, 15, 15), (130, 150, 1, 1), (130,)]),
    ]
    return [(function, tuple(map(torch.randn, shapes))) for function, shapes in calls if native.has_wide_vectors()]
