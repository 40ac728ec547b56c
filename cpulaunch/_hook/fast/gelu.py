"""GELU in one pass, also where Transformers writes it out in arithmetic, as for GPT-2."""

from __future__ import annotations

import math  # noqa: F401  TorchScript compiles the source of a patched `forward` with the names of this module
from functools import partial
from typing import Any

import torch

from ..core.patching import patch
from . import native
from .operators import laid_out, replace_kernel

SMALLEST = 1 << 16  # elements
_FORMS = ("none", "tanh")
_WRITTEN_OUT = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")


def install() -> None:
    replace_kernel("aten::gelu", _gelu, smallest=SMALLEST)
    replace_kernel("aten::gelu_backward", _backward, smallest=SMALLEST)
    for name in _WRITTEN_OUT:
        patch("fast", f"transformers.activations:{name}.forward", _in_one_pass, optional=True)


def _in_one_pass(written_out: Any) -> Any:
    def forward(self: Any, input: Any) -> Any:
        if isinstance(input, torch.Tensor) and input.is_floating_point() and input.is_cpu:
            return torch.nn.functional.gelu(input, approximate="tanh")
        return written_out(self, input)

    return forward


def _gelu(x: Any, *, approximate: str = "none") -> Any:
    if approximate not in _FORMS:
        return NotImplemented
    out = torch.empty_like(x)
    native.gelu(approximate == "tanh", laid_out(x, out), out, x.numel())
    return out


def _backward(gradient: Any, x: Any, *, approximate: str = "none") -> Any:
    if approximate not in _FORMS or (x.dtype, x.shape) != (gradient.dtype, gradient.shape):
        return NotImplemented
    out = torch.empty_like(x if 0 in gradient.stride() else gradient)
    x = x if x.stride() == out.stride() else torch.empty_like(out).copy_(x)
    native.gelu_backward(approximate == "tanh", x, laid_out(gradient, out), out, x.numel())
    return out


def samples() -> list[Any]:
    return [(partial(torch.nn.functional.gelu, approximate=form), (3 * torch.randn(67, 1001),)) for form in _FORMS]
