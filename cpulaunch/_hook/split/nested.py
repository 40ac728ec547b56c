"""The arguments and results of an operator or a model, refused unless all that they hold is understood."""

from __future__ import annotations

import copy
import enum
import operator
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..core import tensors as walking
from ..core.notices import first_line

SCALARS = (type(None), bool, int, float, complex, str, bytes, type(...), range, enum.Enum, type)
SCALARS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_EXACT_SCALARS = frozenset(SCALARS)


class Refusal(BaseException):
    """Why a call cannot be split. It is no Exception, so that a forward pass does not catch it."""


def explain(error: BaseException, otherwise: str) -> str:
    """Why the call runs whole. An error that a signal's handler has raised meanwhile is the script's, and goes on."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in zip(frames, frames[1:]):
        for value in frame.f_locals.values():  # a handler is given the frame that it interrupts
            if value is caller or (type(value) is tuple and any(item is caller for item in value)):
                raise error
    return str(error) if isinstance(error, Refusal) else f"{otherwise} ({first_line(error)})"


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments with each tensor changed. Tuples of any class turn into plain ones."""
    if type(value) in _EXACT_SCALARS:  # quicker than the test below, and this runs for every operator
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [mapped(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    if _is_scalar(value):
        return value
    raise Refusal(f"it hands torch a {type(value).__name__}")


def flatten(value: Any, texts: bool = True) -> tuple[tuple[Any, ...], list[Any]]:
    """Without `texts`, lists of strings are left out: they are the samples' names, and differ at each call."""
    structure, tensors = walking.flatten(value, _contents if texts else _contents_without_texts)
    if len(structure) > walking.MAX_ITEMS:
        raise Refusal(f"it takes or returns over {walking.MAX_ITEMS} Python objects")
    return structure, tensors


def _is_scalar(value: Any) -> bool:
    return isinstance(value, SCALARS) or (type(value).__module__ == "numpy" and not hasattr(value, "__len__"))


def _contents_without_texts(value: Any) -> list[Any] | None:
    return [] if type(value) is list and {*map(type, value)} == {str} else _contents(value)


def _contents(value: Any) -> list[Any] | None:
    if _is_scalar(value):
        return None
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    attributes = [*getattr(value, "__dict__", {}).items(), *(getattr(value, name, None) for name in slots)]
    if isinstance(value, (tuple, list, dict)):
        return [*(value.items() if isinstance(value, dict) else value), *attributes]
    if callable(value) or not attributes:
        raise Refusal(f"it takes or returns a {type(value).__name__}")
    return attributes


def rebuilt(value: Any, old: list[Any], new: list[Any]) -> Any:
    """A copy of `value`, of the same classes, that holds the `new` tensors in place of the `old`."""
    return copy.deepcopy(value, dict(zip(map(id, old), new)))


def check_unchanged(arguments: Any, before: tuple[tuple[Any, ...], list[Any]]) -> None:
    structure, tensors = flatten(arguments)
    if structure != before[0] or not all(map(operator.is_, tensors, before[1])):
        raise Refusal("it changes its arguments")
