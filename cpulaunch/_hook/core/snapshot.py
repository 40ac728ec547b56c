"""What a model's call can change, so that one that went wrong can be undone and run again."""

from __future__ import annotations

import gc
import operator
import pickle
import random
import sys
from typing import Any

import torch

from .torch_internals import version

_ABSENT = object()


class Snapshot:
    """Holds what it is told to keep. Nothing is followed further: a container's items are kept by identity."""

    def __init__(self) -> None:
        self._namespaces: list[tuple[Any, Any, Any, dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._copies: list[tuple[Any, Any, Any]] = []
        self._versions: list[tuple[Any, int | None]] = []

    def keep_names(self, owner: Any, space: Any, names: Any) -> list[Any]:
        """Some attributes or globals, or all if `names` is None. Returns their values."""
        saved = _named(space, names)
        self._namespaces.append((owner, space, names, saved))
        return list(saved.values())

    def keep_container(self, container: Any) -> None:
        self._containers.append((container, container.copy()))

    def keep_cell(self, cell: Any) -> None:
        self._cells.append((cell, cell_content(cell)))

    def keep_array(self, array: Any) -> None:
        self._arrays.append((array, array.tobytes()))

    def keep_tensor(self, tensor: Any, copy: bool) -> None:
        """Without a copy, a write to it is noticed and cannot be undone."""
        if copy and tensor.layout is torch.strided:
            self._copies.append((tensor, tensor.data, tensor.data.clone()))
        else:
            self._versions.append((tensor, version(tensor)))

    def restore(self) -> bool:
        """False, with nothing done, if a tensor without a copy has been written to."""
        if any(version(tensor) != before for tensor, before in self._versions):
            return False
        self.changes(undo=True)
        for tensor, data, copy in self._copies:
            if not torch.equal(data, copy):  # an expanded tensor cannot be written to, and so has not changed
                with torch.inference_mode(data.is_inference()):
                    data.copy_(copy)
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        return True

    def changes(self, undo: bool = False) -> list[str]:
        """The Python objects that have been written to, in words."""
        found = []
        for owner, space, names, saved in self._namespaces:
            for name in sorted({*_named(space, names), *saved}):
                if space.get(name, _ABSENT) is not saved.get(name, _ABSENT):
                    found.append(f"`{name}`")
                    if undo:
                        _assign(owner, space, name, saved.get(name, _ABSENT))
        for container, copy in self._containers:
            if len(container) != len(copy) or not all(map(operator.is_, _items(container), _items(copy))):
                found.append(f"a {type(container).__name__}")
                if undo:
                    container.clear()
                    (container.extend if hasattr(container, "extend") else container.update)(copy)
        for cell, content in self._cells:
            if cell_content(cell) is not content:
                found.append("a variable")
                if undo:
                    cell.cell_contents = content
        for array, content in self._arrays:
            if array.tobytes() != content:
                found.append("an array")
                if undo:
                    array[...] = sys.modules["numpy"].frombuffer(content, array.dtype).reshape(array.shape)
        return found


def cell_content(cell: Any) -> Any:
    return next(iter(gc.get_referents(cell)), None)  # an empty one has none


def _named(space: Any, names: Any) -> dict[str, Any]:
    return {name: value for name, value in list(space.items()) if names is None or name in names}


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
