"""Puts a gate of native/gate.h before a kernel in Python, so that the calls which it does not want stay cheap."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..core import torch_dispatcher as dispatcher
from . import native

_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", *[""] * 3, "bool", *[""] * 3)
_DTYPES += ("bfloat16",)  # in the order of torch's numbers
_slots: dict[str, int] = {}


class Gate:
    def __init__(self, operator: Any, key: str, original_key: str, register: Callable[[], None]) -> None:
        """`register()` registers the Python kernel for `key`, where the kernel of `original_key` serves until then."""
        self._slot = _slots.setdefault(f"{operator.name()}@{key}", len(_slots))
        self._operator, self._key = operator, dispatcher.dispatch_key(key)
        self._set_rule, self._bypass = native.gate_set_rule, native.gate_bypass  # of the library that has this gate
        name, _, overload = operator.name().encode().partition(b".")
        native.gate_connect(tuple(map(native.address_in_torch, dispatcher.GATE_SYMBOLS)))
        original = native.gate_find_kernel(name, overload, int(dispatcher.dispatch_key(original_key)))
        register()
        native.gate_open(self._slot, native.gate_find_kernel(name, overload, int(self._key)), original)
        dispatcher.recompute_dispatch_table(operator)

    def let_through(
        self, argument: int, smallest: dict[Any, tuple[int, int]], only_strided: bool, unusual_keys: int
    ) -> None:
        """`smallest` has the fewest elements that are wanted of a dtype: in any batch, and in a batch of 1."""
        sizes = zip(*(smallest.get(vars(torch).get(name), (sys.maxsize, 0)) for name in _DTYPES))
        count = dispatcher.argument_count(self._operator)
        self._set_rule(self._slot, native.GateRule(count, argument, *sizes, only_strided, unusual_keys))

    def call_original(self, /, *args: Any, **kwargs: Any) -> Any:
        self._bypass(self._slot)
        try:
            return dispatcher.call_kernel(self._operator, self._key, *args, **kwargs)
        except BaseException:
            self._bypass(-1)  # the arguments may have been refused before the gate
            raise
