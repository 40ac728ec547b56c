"""What forked workers would share with the script and each other: the position in a file, or a connection."""

from __future__ import annotations

import contextlib
import gc
import os
import stat
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

_DESCRIPTORS = "/proc/self/fd"
_MOST_OBJECTS, _MOST_ITEMS = 3000, 32
_MADE_FOR_FORKS = ("logging", "multiprocessing")


def open_files() -> dict[int, tuple[int, int]]:
    """The flags and position of each descriptor that reads a file. Outside Linux workers are not forked."""
    import fcntl

    found = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW & ~getattr(os, "O_TMPFILE", 0)
            if descriptor > 2 and not flags & os.O_WRONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                found[descriptor] = flags, os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def reopen(files: dict[int, tuple[int, int]]) -> None:
    """In a new worker: puts a handle of its own under each number, so that any library's `seek` is private."""
    for descriptor, (flags, position) in files.items():
        with contextlib.suppress(OSError):  # closed since; `unshareable` has tried the dataset's
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _held_by(*roots: Any) -> Iterator[Any]:
    """The nearest objects, with the globals that a dataset's methods name."""
    pending, seen = deque(roots), dict[int, Any]()
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.popleft()
        kind = type(item)
        if id(item) in seen or issubclass(kind, (type, ModuleType)) or str(kind.__module__).startswith(_MADE_FOR_FORKS):
            continue
        seen[id(item)] = item
        yield item
        if kind is FunctionType:
            pending += [*map(item.__globals__.get, item.__code__.co_names), *(item.__closure__ or ())]
        elif kind in (list, tuple, set, dict):
            pending += islice(item.values() if kind is dict else item, _MOST_ITEMS * (4 if kind is dict else 1))
        else:
            pending += gc.get_referents(item)[: 4 * _MOST_ITEMS]
            if type(getattr(kind, "__getitem__", None)) is FunctionType:
                pending += (member for base in kind.__mro__[:-1] for member in vars(base).values())


def unshareable(*roots: Any) -> str:
    """Names an open handle that they hold, and of which a worker cannot have its own."""
    for item in _held_by(*roots):
        with contextlib.suppress(Exception):  # it is closed, or has no descriptor after all
            if hasattr(type(item), "fileno") and (descriptor := item.fileno()) > 2:
                mode = os.fstat(descriptor).st_mode
                if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                    return f"an open {'connection' if stat.S_ISSOCK(mode) else 'pipe'} ({type(item).__name__})"
                if os.path.isdir(_DESCRIPTORS) and not os.access(f"{_DESCRIPTORS}/{descriptor}", os.R_OK):
                    return "a file that cannot be opened again"
    return ""
