"""The Python objects that a forward pass can name: its modules' attributes, and its globals and closures.

A change in them calls for a new proof. A write to them by the pass itself would be made once for each shard.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import logging
import operator
import os
import queue
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..core import torch_internals
from ..core.snapshot import Generators, Snapshot, cell_content
from .nested import SCALARS, Refusal
from .trace import HOOKS, SETTINGS

_CONTAINERS = (dict, list, set, collections.deque)
_MAX_ITEMS = 1000  # of a container whose items are looked into
_MAX_ARRAY_BYTES = 1 << 16
# What a pass does to these cannot be seen, or done by two threads.
_OPAQUE = (Iterator, queue.Queue, queue.SimpleQueue, threading.local, type(threading.Lock()), type(threading.RLock()))
_OPAQUE += (random.Random,)  # type: ignore[assignment]
_COMPILED = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
_DYNAMIC = {"getattr", "setattr", "vars", "__dict__"}
_SEEDING = {"manual_seed", "set_rng_state", "fork_rng"}
_SETTINGS = {"backends", "sdpa_kernel", "set_num_threads", "set_default_dtype", "catch_warnings"}
_COLLECTIVES = {"all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all", "barrier"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_HOOK = __name__.split(".")[0]
# Their methods have the names of tensors' (`to`, `log`), and lead to all of a trainer.
_FRAMEWORKS = ("lightning", "pytorch_lightning", "torchmetrics", "numpy", "torch.nn.modules.module", _HOOK)


@functools.cache
def _origin(module: str | None) -> str:
    """Of the script's own code we follow all. Of a library's, only the attributes that it names."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    if f"{module}.".startswith(tuple(f"{name}." for name in _FRAMEWORKS)) or module in sys.builtin_module_names:
        return "skip"
    if "-packages" in path:
        return "library"
    return "skip" if path.startswith(_STANDARD_LIBRARY) else "script"


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    texts = (value for value in code.co_consts if isinstance(value, str) and value.isidentifier())
    return frozenset(code.co_names).union(texts, *inner)


@functools.lru_cache(4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Not attributes: a loop's variable `step` is nothing to a pass that reads `self.step`."""
    if "globals" in code.co_names:
        return _names_in(code)
    inner = (_globals_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return frozenset(own).union(*inner)


class State(Snapshot):
    def __init__(self, model: Any, names: set[str]) -> None:
        """`names` are those that the model's code uses. It grows here, and may be kept for the next time."""
        self._names, self._script_names = names, set[str]()
        names.update(
            ("forward", "__call__", "__getitem__", "__getattr__", "__wrapped__", *torch_internals.MODULE_STATE)
        )
        while True:
            known = len(names), len(self._script_names)
            self._walk(model)
            if known == (len(names), len(self._script_names)):
                break
        if self._script_names & _SEEDING:
            self.refusal = "it sets torch's seed"
        if self._script_names & _SETTINGS:
            self.refusal = SETTINGS
        if self._script_names & _COLLECTIVES:
            self.refusal = "it talks to other ranks"
        self.flags = hash(repr(self._flags))
        self._spaces = [space for _, space, _, _ in self._namespaces]
        self._holders = [container for container, _ in self._containers]
        self._owners = [space for _, space, _, saved in self._namespaces for _ in saved]
        self._keys = [name for *_, saved in self._namespaces for name in saved]
        self._lengths, self._values = self._look()

    def _walk(self, model: Any) -> None:
        super().__init__()
        self.refusal = ""
        self.tensors: list[Any] = []
        self._flags: list[Any] = []
        seen: dict[int, Any] = {}
        pending = [model]
        while pending:
            value = pending.pop()
            if isinstance(value, SCALARS) and not isinstance(value, type):
                self._flags.append(value)
            elif id(value) not in seen:
                seen[id(value)] = value
                self._flags.append(type(value))
                pending += self._visit(value)

    def _visit(self, value: Any) -> list[Any]:
        """Notes what can change in `value`, and gives what it leads to."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, _COMPILED) or torch_internals.is_compiled_code(value):
            self.refusal = "a part of it is compiled, which hides its operators"
        elif _is_opaque(value):
            self.refusal = f"it uses a {kind.__name__}, which shards cannot share"
        elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
            if value.nbytes <= _MAX_ARRAY_BYTES:
                self.keep_array(value)
                self._flags.append(value.tobytes())
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)) and not isinstance(value, torch.nn.Module):
            if isinstance(value, _CONTAINERS):
                self.keep_container(value)
            items = value.values() if isinstance(value, dict) else value
            return [item for item in items if not self._is_metric(item, value)] if len(value) <= _MAX_ITEMS else []
        elif kind is types.FunctionType:
            return self._visit_function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            return [value.__self__, getattr(value, "__func__", None)]
        elif kind is functools.partial:
            return [value.func, value.args, value.keywords]
        elif kind in (staticmethod, classmethod, property):
            return [value.fget if kind is property else value.__func__]
        elif isinstance(value, types.ModuleType):
            return self.keep_names(value, vars(value), self._names) if _origin(value.__name__) == "script" else []
        elif isinstance(value, type):
            own = self.keep_names(value, vars(value), self._names) if _origin(value.__module__) != "skip" else []
            return [*own, *value.__bases__]
        elif not isinstance(value, logging.Logger):
            if isinstance(value, torch.nn.Module) and torch_internals.has_hooks(value):
                self.refusal = HOOKS
            dynamic = self._script_names & _DYNAMIC and _origin(kind.__module__) == "script"
            space = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
            return [kind, *self.keep_names(value, space, None if dynamic else self._names)]
        return []

    def _is_metric(self, item: Any, container: Any) -> bool:
        """A metric that the model holds for its training step, and that the forward pass does not name."""
        if not (isinstance(item, torch.nn.Module) and hasattr(type(item), "compute") and isinstance(container, dict)):
            return False
        return not any(name in self._names for name, other in container.items() if other is item)

    def _visit_function(self, function: Any) -> list[Any]:
        origin, names = _origin(function.__globals__.get("__name__")), _names_in(function.__code__)
        enclosed = [cell_content(cell) for cell in function.__closure__ or ()]
        if origin == "script":
            self._names |= names
            self._script_names |= names
            for cell in function.__closure__ or ():
                self.keep_cell(cell)
            found = self.keep_names(None, function.__globals__, _globals_in(function.__code__))
            found += self.keep_names(function, vars(function), names)
            return [*found, *enclosed, function.__defaults__, function.__kwdefaults__]
        if origin == "library":
            self._names |= names
        return [value for value in enclosed if isinstance(value, (types.FunctionType, types.MethodType))]

    def _look(self) -> tuple[list[Any], list[Any]]:
        """This runs twice a call, so each loop is one of C's."""
        lengths = [*map(len, self._spaces), *map(len, self._holders)]
        values = gc.get_referents(*self._holders, *(cell for cell, _ in self._cells))
        return lengths, [*values, *map(operator.getitem, self._owners, self._keys)]

    def is_current(self) -> bool:
        try:
            lengths, values = self._look()
        except KeyError:
            return False
        same = lengths == self._lengths and all(map(operator.is_, values, self._values))
        return same and all(array.tobytes() == content for array, content in self._arrays)

    def changes(self, undo: bool = False) -> list[str]:
        """Names that the pass does not use were written by someone else."""
        return [] if self.is_current() else super().changes(undo)


def _is_opaque(value: Any) -> bool:
    kind = type(value)
    slotted = getattr(kind, "__slots__", ()) and _origin(kind.__module__) == "script"
    return bool(slotted or isinstance(value, _OPAQUE) or kind.__module__.startswith("numpy.random"))


def check_side_effects(state: State, generators: Generators) -> None:
    if changes := state.changes():
        raise Refusal(f"its forward pass writes to {changes[0]}")
    if generators.moved_outside_torch():
        raise Refusal("it draws random numbers outside torch")
