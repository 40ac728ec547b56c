"""Reaches the tensors in a call's arguments and results."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
import torch.fx

MAX_DEPTH = 6  # also ends a structure that holds itself
_TENSORS = (torch.Tensor, torch.fx.Proxy)
_CONTAINERS = (tuple, list, dict, UserDict)
_SCALARS = {type(None), bool, int, float, str}


def tensors_in(value: Any, depth: int = MAX_DEPTH) -> list[Any]:
    """Also the proxies that stand for tensors while torch.fx traces."""
    if isinstance(value, _TENSORS):
        return [value]
    found = []
    if depth and isinstance(value, _CONTAINERS):
        for item in value if isinstance(value, (tuple, list)) else value.values():
            if type(item) not in _SCALARS:
                found += tensors_in(item, depth - 1)
    return found


def map_tensors(change: Callable[[Any], Any], value: Any, depth: int = MAX_DEPTH) -> Any:
    """`value` with each tensor changed. Mutable containers are changed in place, and keep their class."""
    if isinstance(value, torch.Tensor):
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
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        store = getattr(value, "__dict__", {})
    else:
        return value
    for key, old in list(store.items() if isinstance(store, dict) else enumerate(store)):
        new = map_tensors(change, old, depth - 1)
        if new is not old:
            store[key] = new
    return value
