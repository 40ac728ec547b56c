"""GELU in one pass of C, also where a script has written it out in arithmetic, as GPT-2 does in eight passes."""

from __future__ import annotations

import math
import sys
from types import FunctionType
from typing import Any
from weakref import WeakSet

import torch

from ..core.patching import replace_code
from ..core.safety import guarded
from ..core.torch_internals import never_compiled
from . import formulas, native
from .calls import laid_out, ordinary, ordinary_backward, replace

SMALLEST = 1 << 16  # elements
_FORMS = {
    "none": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
# It names nothing of ours, so a function that is pickled by value still runs under plain python.
_SHORTCUT = """
import torch as _torch
if {x}.__class__ is _torch.Tensor and {x}.dtype is _torch.float32 and {x}.is_cpu:
    if not (_torch.compiler.is_compiling() or _torch.jit.is_tracing()):
        return _torch.nn.functional.gelu({x}, approximate={form!r})
"""
_seen: WeakSet[type] = WeakSet()


def install() -> None:
    replace("aten::gelu", _gelu)
    shorten = guarded(_shorten, "--fast-gelu")

    def on_submodule(parent: Any, name: str, child: Any) -> None:
        if not torch.compiler.is_compiling():
            shorten(parent, child)

    # As a model is built, and not at a function's first call: a checkpoint must recompute what it first computed.
    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def _shorten(parent: Any, child: Any) -> None:
    """Looks for GELU among the methods of these modules, and the functions in the files that define them."""
    for kind in (*type(parent).__mro__, *type(child).__mro__):
        if kind in _seen:
            continue
        _seen.add(kind)
        for value in (*vars(kind).values(), *getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()):
            function = value.__func__ if type(value) is staticmethod else value
            if type(function) is not FunctionType or {"tanh", "erf"}.isdisjoint(function.__code__.co_names):
                continue
            formula = formulas.read(function)
            for form, exact in _FORMS.items():
                if formula and formula.equals(exact):
                    replace_code("kernels", function, formula.after(_SHORTCUT.format(x=formula.variable, form=form)))


def _gelu(x: Any, *, approximate: str = "none") -> Any:
    if approximate in _FORMS and ordinary(x) and x.numel() >= SMALLEST and native.load("gelu"):
        return _Gelu.apply(x, approximate)
    return NotImplemented


class _Gelu(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, form: str) -> Any:
        ctx.save_for_backward(x)
        ctx.form = form
        out = torch.empty_like(x)
        native.load("gelu").gelu(form == "tanh", laid_out(x, out), out, x.numel())
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        (x,) = ctx.saved_tensors
        if not ordinary_backward(gradient, x):
            return torch.ops.aten.gelu_backward(gradient, x, approximate=ctx.form), None
        out = torch.empty_like(x)
        x = x if x.stride() == out.stride() else torch.empty_like(out).copy_(x)
        native.load("gelu").gelu_backward(ctx.form == "tanh", x, laid_out(gradient, out), out, x.numel())
        return out, None
