"""The Python that a training loop runs at every step: the profiler's ranges, and the walk over a model's parameters."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from ..core import torch_classes as classes
from ..core import torch_internals as internals
from . import handles
from .operators import ran
from .shortcuts import shortcut

_TORCHS_OWN = ("Optimizer.", "enumerate(DataLoader)")
_WALKERS = classes.module_walkers(torch.nn.Module)
_named_modules = torch.nn.Module.named_modules


def install() -> None:
    handles.connect()
    shortcut("torch.autograd.profiler:record_function.__enter__", _enter)
    shortcut("torch.nn.modules.module:Module.parameters", _parameters)


def _enter(self: Any) -> Any:
    if not str(self.name).startswith(_TORCHS_OWN) or classes.is_profiling():
        return NotImplemented
    classes.skip_range(self)
    ran["loops"] += 1
    return self


def _parameters(self: Any, recurse: bool = True) -> Any:
    if not recurse or classes.module_walkers(type(self)) != _WALKERS or "named_parameters" in vars(self):
        return NotImplemented
    ran["loops"] += 1
    return _walk(self)


def _walk(model: Any) -> Iterator[Any]:
    """In torch's order, and as lazily, but with no names and no generator for each module."""
    modules, parameters, pending = set(), set(), [model]  # type: ignore[var-annotated]
    children_key, parameters_key = internals.MODULE_STATE[:2]
    while pending:
        if (module := pending.pop()) is None or module in modules:
            continue
        modules.add(module)
        state = module.__dict__
        own, children = state.get(parameters_key), state.get(children_key)
        if type(module).named_modules is not _named_modules or not (
            isinstance(own, dict) and isinstance(children, dict)
        ):
            yield from (parameter for _, parameter in islice(model.named_parameters(), len(parameters), None))
            return
        for parameter in own.values():
            if parameter is not None and id(parameter) not in parameters:
                parameters.add(id(parameter))
                yield parameter
        if children:
            pending += reversed(children.values())


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def load(x: Any) -> Any:
        return list(torch.utils.data.DataLoader(x.detach(), 2))

    def walk() -> Any:
        return [parameter.detach() for parameter in torch.nn.TransformerEncoderLayer(2, 1, 3).parameters()]

    return [(load, (torch.randn(4, 3),)), (walk, ())]
