"""Pauses the garbage collector while a large library is imported, which makes many objects and little garbage."""

from __future__ import annotations

import gc
from functools import partial

from ..core.imports import before_import

_LIBRARIES = ("torch", "torch._dynamo", "torchvision", "transformers", "lightning", "pytorch_lightning", "timm")
_paused_by: list[str] = []
_FROZEN_AT_START = gc.get_freeze_count()  # Python 3.12 keeps its immortal objects there


def _pause(name: str) -> None:
    if gc.isenabled():
        _paused_by.append(name)
        gc.disable()


def _resume(name: str) -> None:
    if name in _paused_by:
        _paused_by.remove(name)
        if gc.get_freeze_count() <= _FROZEN_AT_START:
            # This makes all objects old without a look at them. Left frozen, a file in a cycle would never be flushed.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def install() -> None:
    for name in _LIBRARIES:
        before_import(name, partial(_pause, name), at_end=partial(_resume, name))
