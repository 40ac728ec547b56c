"""Loads the library of a C source in this folder at its first use, and calls it."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..core.notices import first_line, notices
from . import build

_libraries: dict[str, Library | None] = {}


class Library:
    """The functions of one source. They return nothing, and run without the GIL.

    A tensor or None is passed as a pointer, an int as int64_t, a float as double, a tuple as an array of int64_t.
    """

    def __init__(self, path: Path) -> None:
        self._loaded = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = self._loaded[name]
        function.restype = None

        def call(*arguments: Any) -> None:
            torch.get_num_threads()  # gives a new thread's OpenMP team the size that torch would
            function(*[_TO_C.get(type(argument), _pointer)(argument) for argument in arguments])

        setattr(self, name, call)
        return call


def _pointer(tensor: Any) -> Any:
    return None if tensor is None else ctypes.c_void_p(tensor.data_ptr())


def _array(numbers: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)


_TO_C: dict[type, Callable[[Any], Any]] = {
    int: ctypes.c_int64,
    bool: ctypes.c_int64,
    float: ctypes.c_double,
    tuple: _array,
    torch.Size: _array,
}


def load(name: str) -> Any:
    """The Library of NAME.c. Where it cannot be had, None, and one line tells why."""
    # Threads that come at once each build it: a lock could be held in a fork. All get the first one's answer.
    return _libraries[name] if name in _libraries else _libraries.setdefault(name, _opened(name))


def has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in build.VECTOR_FLAGS


def _opened(name: str) -> Library | None:
    instructions = torch.backends.cpu.get_cpu_capability()
    with suppress(OSError):
        return Library(build.library(name, instructions, build.cache_folder()))
    try:
        with tempfile.TemporaryDirectory() as scratch:  # the cache may be read-only, full, damaged or mounted noexec
            return Library(build.library(name, instructions, Path(scratch)))
    except OSError as error:
        notices.tell(f"--fast goes on without its C code, and gains less ({first_line(error)})")
        return None
