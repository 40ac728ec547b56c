"""Remembers answers that cost a process start, for as long as the files that they are about stay the same."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cpulaunch.files import write_atomically


def _stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except OSError:
        return path
    return f"{path}:{found.st_mtime_ns}:{found.st_size}"


def remembered(environ: Mapping[str, str], question: str, files: Sequence[str], ask: Callable[[], Any]) -> Any:
    """The JSON value of `ask()`. None is never kept. A cache that cannot be used only costs time."""
    # A home is shared by a cluster's nodes, whose kernels and page sizes may differ.
    kernel = os.uname()[2:] if hasattr(os, "uname") else ()
    key = "\n".join([question, *kernel, *map(_stamp, files)])
    home = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = os.path.join(home, "cpulaunch", f"probe-{zlib.crc32(os.fsencode(key)):08x}.json")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path, encoding="utf-8") as file:
        return json.load(file)[key]
    answer = ask()
    if answer is not None:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, json.dumps({key: answer}))
    return answer
