"""Reaches the tensors in a call's arguments and results."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

MAX_ITEMS = 10_000  # also ends a structure that holds itself


def _items_of(value: Any) -> list[Any] | None:
    if isinstance(value, (tuple, list)):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    return list(getattr(value, "__dict__", {}).values()) if dataclasses.is_dataclass(type(value)) else None


def flatten(value: Any, contents: Callable[[Any], Any] = _items_of) -> tuple[tuple[Any, ...], list[Any]]:
    """The structure of `value`, with all that is no tensor; and each tensor once. It stops after MAX_ITEMS.

    `contents(item)` lists what an item holds, or gives None for a leaf. torch must have been imported.
    """
    tensor, structure, pending = sys.modules["torch"].Tensor, list[Any](), [value]
    tensors: dict[int, tuple[int, Any]] = {}
    while pending and len(structure) <= MAX_ITEMS:
        item = pending.pop()
        if isinstance(item, tensor):
            structure.append(tensors.setdefault(id(item), (len(tensors), item))[0])
        elif (inside := contents(item)) is None:
            structure += type(item), item
        else:
            structure += type(item), len(inside)
            pending += reversed(inside[:MAX_ITEMS])
    return tuple(structure), [item for _, item in tensors.values()]


def tensors_in(value: Any) -> list[Any]:
    """Those in tuples, lists, mappings and dataclasses, in order."""
    return flatten(value)[1]


def map_tensors(change: Callable[[Any], Any], value: Any, depth: int = 6) -> Any:
    """`value` with each tensor changed. Mutable containers are changed in place, and keep their class."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return change(value)
    if not depth:
        return value
    if isinstance(value, tuple):
        items = [map_tensors(change, item, depth - 1) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (list, dict)):
        store: Any = value
    elif dataclasses.is_dataclass(type(value)):
        store = getattr(value, "__dict__", {})
    else:
        return value
    for key, old in list(store.items() if isinstance(store, dict) else enumerate(store)):
        new = map_tensors(change, old, depth - 1)
        if new is not old:
            store[key] = new
    return value
