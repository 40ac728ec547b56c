"""Runs small Linear layers, and the activations between them in a Sequential, as one node of autograd's graph.

Nothing is kept of a module between calls. Each call looks for hooks, subclasses and replaced functions, and leaves
a layer that has any to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..core import torch_classes as classes
from . import handles, programs
from .expressions import Expression
from .operators import ran
from .shortcuts import shortcut


def _is_positive(number: Any) -> bool:
    """Then the sign of the result tells that of the input."""
    return not isinstance(number, str) and bool(0 < number < math.inf)


def _gelu(e: Expression, x: int, approximate: str) -> int:
    if approximate == "none":
        return e.mul(x, e.add("normal_cdf", x))
    slope = e.add("affine", e.mul(x, x), alpha=0.044715, beta=1)
    return e.mul(x, e.add("sigmoid", e.mul(x, slope, math.sqrt(8 / math.pi))))


# For each class: what its forward calls, the attributes that matter, which values of them we take, and the expression.
_ACTIVATIONS: dict[Any, tuple[Any, str, tuple[str, ...], Callable[..., bool], Callable[..., int]]] = {
    nn.Tanh: (torch, "tanh", (), lambda: True, lambda e, x: e.add("tanh", x)),
    nn.Sigmoid: (torch, "sigmoid", (), lambda: True, lambda e, x: e.add("sigmoid", x)),
    nn.ReLU: (functional, "relu", (), lambda: True, lambda e, x: e.add("relu", x)),
    nn.LeakyReLU: (
        functional,
        "leaky_relu",
        ("negative_slope",),
        _is_positive,
        lambda e, x, a: e.add("leaky", x, alpha=a),
    ),
    nn.ELU: (functional, "elu", ("alpha",), _is_positive, lambda e, x, a: e.add("elu", x, alpha=a)),
    nn.SiLU: (functional, "silu", (), lambda: True, lambda e, x: e.mul(x, e.add("sigmoid", x))),
    nn.GELU: (functional, "gelu", ("approximate",), ("none", "tanh").__contains__, _gelu),
    nn.Softplus: (
        functional,
        "softplus",
        ("beta", "threshold"),
        lambda *both: both == (1, 20),
        lambda e, x, *_: e.add("softplus", x),
    ),
    nn.Mish: (functional, "mish", (), lambda: True, lambda e, x: e.mul(x, e.add("tanh", e.add("softplus", x)))),
}
_KEEPING = {nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU}  # their derivative is a function of their result
_MOST_PROGRAMS = 1024  # a script may change an activation's slope at every step
_run: Any = None


def install() -> None:
    global _run
    nodes = programs.connect()
    shortcut("torch.nn.modules.container:Sequential.forward", _in_runs)
    shortcut("torch.nn.modules.linear:Linear.forward", _alone)
    kinds: dict[Any, Any] = {
        kind: (_guards(kind, owner, name), options, ()) for kind, (owner, name, options, *_) in _ACTIVATIONS.items()
    }
    kinds[nn.Linear] = _guards(nn.Linear, functional, "linear"), ("in_features", "out_features"), ("weight", "bias")
    hooks = classes.global_module_hooks()
    _run = handles.builtin("sequential_run", (kinds, _programs, hooks, "__dict__", *classes.MODULE_NAMES, nodes))


def _guards(kind: Any, owner: Any, name: str) -> tuple[Any, ...]:
    return (kind, "forward", kind.forward, owner, name, getattr(owner, name), *classes.plain_call_of(kind))


def _in_runs(self: Any, input: Any) -> Any:
    if type(input) is not torch.Tensor or input.dtype is not torch.float32:
        return NotImplemented
    modules = list(every := tuple(iter(self)))
    if nn.Linear not in map(type, modules):
        return NotImplemented
    while modules:
        left = len(modules)
        if (result := _run(modules, input)) is None:
            input = modules.pop(0)(input)
            continue
        # A second derivative may pass through the node but not through its result, whose hooks would then get None.
        is_passed_by = (
            input.requires_grad and left - len(modules) > 1 and type(every[-1 - len(modules)]) not in _KEEPING
        )
        input = result.clone() if is_passed_by else result
        ran["sequential"] += 1
    return input


def _alone(self: Any, input: Any) -> Any:
    if type(self) is not nn.Linear:
        return NotImplemented
    if (result := _run([self], input)) is not None:
        ran["sequential"] += 1
        return result
    state, own = vars(self), classes.parameters_of(self)
    if "weight" in state or "bias" in state or "weight" not in own or "bias" not in own:
        return NotImplemented
    return functional.linear(input, own["weight"], own["bias"])  # sparing Module.__getattr__ pays for having asked


class _Programs(dict[tuple[Any, ...], Any]):
    def __missing__(self, key: tuple[Any, ...]) -> Any:
        return self.setdefault(key, _program(key)) if len(self) < _MOST_PROGRAMS else None


def _program(key: tuple[Any, ...]) -> Any:
    expression, entries = Expression(), iter(key)
    x = expression.input(key[1])
    for kind in entries:
        if kind is nn.Linear:
            inputs, outputs, weight, bias = islice(entries, 4)
            if not (weight and type(inputs) is type(outputs) is int and inputs > 0 < outputs):
                return None
            x = expression.layer(x, outputs, bias is not None)
        else:
            _, _, names, takes, add = _ACTIVATIONS[kind]
            options = list(islice(entries, len(names)))
            if not takes(*options):
                return None
            x = add(expression, x, *options)
    return programs.Program(expression, [x])


_programs = _Programs()


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def network(x: Any, *weights: Any) -> Any:
        layers = [nn.Linear(*reversed(weight.shape)) for weight in weights[::2]]
        for layer, weight, bias in zip(layers, weights[::2], weights[1::2]):
            classes.parameters_of(layer).update(weight=weight, bias=bias)
        y = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.ReLU(), layers[2])(x)
        return y, *torch.autograd.grad(y.square().sum(), x, create_graph=True)

    def inputs(rows: int, width: int) -> tuple[Any, ...]:
        shapes = (rows, 5), (width, 5), (width,), (width, width), (width,), (3, width), (3,)
        return tuple(torch.randn(shape) / 4 for shape in shapes)

    def hooked(x: Any, *weights: Any) -> Any:
        """Wrong if we miss the hooks."""
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            before, (y, _) = ran["sequential"], network(x, *weights)
        return (y if ran["sequential"] == before else -y), *network(x, *weights)

    return [(hooked, inputs(1, 20)), (network, inputs(40, 260)), (network, inputs(900, 50))]
