"""--int16: large fp32 products from block-scaled 16-bit integers, which multiply faster. Tensors stay fp32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core.notices import notices
from . import native, timing
from .operators import replace_kernel, torchs_own

TOLERANCE = 3e-4
_PRODUCTS = {"mm": 1, "bmm": 1, "addmm": 2, "baddbmm": 2}  # with the place of the right matrix
# Below these, rounding the operands costs more than integers save.
SHORTEST_SIDE, FEWEST_PRODUCTS = 48, 1 << 23


def install() -> None:
    if not native.has_wide_vectors():
        return notices.tell("--int16 has no effect: it needs AVX2 or AVX-512, and torch uses neither here")
    for name, place in _PRODUCTS.items():
        for operator in (f"aten::{name}", f"aten::{name}.out"):  # compiled code calls the second
            replace_kernel(operator, partial(_product, operator), argument=place, smallest=SHORTEST_SIDE**2)


def _product(operator: str, *tensors: Any, **options: Any) -> Any:
    *added, a, b = tensors
    if not (a.dim() == b.dim() == 2 + ("bmm" in operator) and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]):
        return NotImplemented
    shape, out = (*a.shape[:-1], b.shape[-1]), options.get("out")
    if (
        min(*a.shape[-2:], shape[-1]) < SHORTEST_SIDE
        or a.numel() * shape[-1] < FEWEST_PRODUCTS
        or (options.get("alpha", 1), options.get("beta", 1)) != (1, 1)
        or any(x.dtype is not torch.float32 for x in tensors)
        or any(x.dim() > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1])) for x in added)
        or (out is not None and not _is_free(out, shape, tensors))
    ):
        return NotImplemented

    def ours() -> Any:
        return _multiply(a, b, added[0].expand(shape) if added else None, a.new_empty(shape) if out is None else out)

    key = (*shape, a.shape[-1], f"{a.stride(-1) == 1} {b.stride(-1) == 1}")
    runs = {"int16": ours, "torch": partial(torchs_own(operator), *tensors, **options)}
    return ours() if timing.choose("int16", key, runs) == "int16" else NotImplemented


def _is_free(out: Any, shape: tuple[int, ...], inputs: tuple[Any, ...]) -> bool:
    """Whether C can fill it, and torch fill it again if C gives up."""
    fits = (out.dtype, out.shape) == (torch.float32, shape) and out.is_contiguous()
    return fits and out.untyped_storage().data_ptr() not in [x.untyped_storage().data_ptr() for x in inputs]


def _multiply(a: Any, b: Any, bias: Any, out: Any) -> Any:
    a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (a, b.mT))
    bias = bias if bias is None or bias.stride(-1) == 1 else bias.contiguous()
    operands = [native.Int16Operand(x, *(() if x is None else (0, *x.stride())[-3:])) for x in (a, b, bias)]
    done = native.int16_product(*(1, *out.shape)[-3:], a.shape[-1], *operands, out)
    return out if done else NotImplemented


def samples() -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """With their gradients they have each layout, whole and partial tiles, and more than one block."""
    calls = [(torch.nn.functional.linear, [(170, 300), (181, 300), (181,)]), (torch.bmm, [(8, 100, 90), (8, 90, 120)])]
    return [(function, tuple(map(torch.randn, shapes))) for function, shapes in calls if native.has_wide_vectors()]
