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
import pickle
import queue
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..core import torch_internals
from .nested import SCALARS, Refusal
from .trace import HOOKS

_CONTAINERS = (dict, list, set, collections.deque)
_MAX_ITEMS = 1000  # of a container whose items are looked into
_MAX_ARRAY_BYTES = 1 << 16
# What a pass does to these cannot be seen, or done by two threads.
_OPAQUE = (Iterator, queue.Queue, queue.SimpleQueue, threading.local, type(threading.Lock()), type(threading.RLock()))
_OPAQUE += (random.Random,)  # type: ignore[assignment]
_COMPILED = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
_DYNAMIC = {"getattr", "setattr", "vars", "__dict__"}
_SEEDING = {"manual_seed", "set_rng_state", "fork_rng"}
_COLLECTIVES = {"all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all", "barrier"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_HOOK = __name__.split(".")[0]
# Their methods have the names of tensors' (`to`, `log`), and lead to all of a trainer.
_FRAMEWORKS = ("lightning", "pytorch_lightning", "torchmetrics", "numpy", "torch.nn.modules.module", _HOOK)
_ABSENT = object()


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


class State:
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
        if self._script_names & _COLLECTIVES:
            self.refusal = "it talks to other ranks"
        self.flags = hash(repr(self._flags))
        self._copies = [container.copy() for container in self._containers]
        self._spaces = [space for _, space, _ in self._namespaces]
        self._saved = [_named(space, names) for _, space, names in self._namespaces]
        self._owners = [space for space, saved in zip(self._spaces, self._saved) for _ in saved]
        self._keys = [name for saved in self._saved for name in saved]
        self._lengths, self._values = self._look()

    def _walk(self, model: Any) -> None:
        self.refusal = ""
        self.tensors: list[Any] = []
        self._flags: list[Any] = []
        self._containers: list[Any] = []
        self._cells: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._namespaces: list[tuple[Any, Any, Any]] = []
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
                self._arrays.append((value, value.tobytes()))
                self._flags.append(value.tobytes())
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)) and not isinstance(value, torch.nn.Module):
            if isinstance(value, _CONTAINERS):
                self._containers.append(value)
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
            return self._watch(value, vars(value), self._names) if _origin(value.__name__) == "script" else []
        elif isinstance(value, type):
            own = self._watch(value, vars(value), self._names) if _origin(value.__module__) != "skip" else []
            return [*own, *value.__bases__]
        elif not isinstance(value, logging.Logger):
            if isinstance(value, torch.nn.Module) and torch_internals.has_hooks(value):
                self.refusal = HOOKS
            dynamic = self._script_names & _DYNAMIC and _origin(kind.__module__) == "script"
            space = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
            return [kind, *self._watch(value, space, None if dynamic else self._names)]
        return []

    def _is_metric(self, item: Any, container: Any) -> bool:
        """A metric that the model holds for its training step, and that the forward pass does not name."""
        if not (isinstance(item, torch.nn.Module) and hasattr(type(item), "compute") and isinstance(container, dict)):
            return False
        return not any(name in self._names for name, other in container.items() if other is item)

    def _watch(self, owner: Any, space: Any, names: Any) -> list[Any]:
        self._namespaces.append((owner, space, names))
        return list(_named(space, names).values())

    def _visit_function(self, function: Any) -> list[Any]:
        origin, names = _origin(function.__globals__.get("__name__")), _names_in(function.__code__)
        cells = [(cell, _content(cell)) for cell in function.__closure__ or ()]
        if origin == "script":
            self._names |= names
            self._script_names |= names
            self._cells += cells
            found = self._watch(None, function.__globals__, _globals_in(function.__code__))
            found += self._watch(function, vars(function), names)
            return [*found, *(value for _, value in cells), function.__defaults__, function.__kwdefaults__]
        if origin == "library":
            self._names |= names
        return [value for _, value in cells if isinstance(value, (types.FunctionType, types.MethodType))]

    def _look(self) -> tuple[list[Any], list[Any]]:
        """This runs twice a call, so each loop is one of C's."""
        lengths = [*map(len, self._spaces), *map(len, self._containers)]
        values = gc.get_referents(*self._containers, *(cell for cell, _ in self._cells))
        return lengths, [*values, *map(operator.getitem, self._owners, self._keys)]

    def is_current(self) -> bool:
        try:
            lengths, values = self._look()
        except KeyError:
            return False
        same = lengths == self._lengths and all(map(operator.is_, values, self._values))
        return same and all(array.tobytes() == content for array, content in self._arrays)

    def changes(self, undo: bool) -> list[str]:
        """What has been written since the start. Names that the pass does not use were written by someone else."""
        if self.is_current():
            return []
        found = []
        for (owner, space, names), saved in zip(self._namespaces, self._saved):
            for name in sorted({*_named(space, names), *saved}):
                if space.get(name, _ABSENT) is not saved.get(name, _ABSENT):
                    found.append(f"`{name}`")
                    if undo:
                        _assign(owner, space, name, saved.get(name, _ABSENT))
        for container, copy in zip(self._containers, self._copies):
            if len(container) != len(copy) or not all(map(operator.is_, _items(container), _items(copy))):
                found.append(f"a {type(container).__name__}")
                if undo:
                    container.clear()
                    (container.extend if hasattr(container, "extend") else container.update)(copy)
        for cell, content in self._cells:
            if _content(cell) is not content:
                found.append("a variable")
                if undo:
                    cell.cell_contents = content
        for array, content in self._arrays:
            if array.tobytes() != content:
                found.append("an array")
                if undo:
                    array[...] = sys.modules["numpy"].frombuffer(content, array.dtype).reshape(array.shape)
        return found


def _named(space: Any, names: Any) -> dict[str, Any]:
    """None stands for all names."""
    return {name: value for name, value in list(space.items()) if names is None or name in names}


def _is_opaque(value: Any) -> bool:
    kind = type(value)
    slotted = getattr(kind, "__slots__", ()) and _origin(kind.__module__) == "script"
    return bool(slotted or isinstance(value, _OPAQUE) or kind.__module__.startswith("numpy.random"))


def _content(cell: Any) -> Any:
    return next(iter(gc.get_referents(cell)), None)  # an empty one has none


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _assign(owner: Any, space: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del space[name]
    else:
        space[name] = value


class Generators:
    """The states of torch's, Python's and NumPy's global random generators."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy.random")
        self._torch, self._python = torch.get_rng_state(), random.getstate()
        self._numpy = numpy and numpy.get_state(legacy=False)

    def moved_outside_torch(self) -> bool:
        now = Generators()
        return now._python != self._python or pickle.dumps(now._numpy) != pickle.dumps(self._numpy)

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)


def check_side_effects(state: State, generators: Generators) -> None:
    if changes := state.changes(undo=False):
        raise Refusal(f"its forward pass writes to {changes[0]}")
    if generators.moved_outside_torch():
        raise Refusal("it draws random numbers outside torch")
