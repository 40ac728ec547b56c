"""Diverts a trial's writes in Python, where the kernel cannot do it with an overlay mount.

Config: `folder` (the trial's own); the paths that are left alone, `unprotected` and `overlaid`; and `mounted`,
whether the kernel lets a write through only where it does no harm.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import Any, NamedTuple

from ...core import torch_internals as internals
from ...core.patching import patch
from ...core.safety import say
from .files import divert_files
from .mirror import View

UNSAFE = 70
READ = os.O_RDONLY
REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATE = os.O_RDWR | os.O_CREAT
MODES = {"r": READ, "rb": READ, "w": REPLACE, "wb": REPLACE, "r+": os.O_RDWR}


class NativeCall(NamedTuple):
    """A function that opens a path in native code."""

    target: str
    position: int
    keyword: str
    flags: int | None  # None: the argument after the path, `mode`, says


CALLS = (
    NativeCall(internals.ARCHIVE_WRITER, 1, "", REPLACE),
    NativeCall(internals.ARCHIVE_READER, 1, "", READ),
    NativeCall(internals.SAVE_SCRIPT_MODULE, 1, "filename", REPLACE),
    NativeCall(internals.SAVE_MOBILE_MODULE, 1, "filename", REPLACE),
    NativeCall(internals.SAVE_SCRIPT_FUNCTION, 1, "filename", REPLACE),
    NativeCall(internals.LOAD_SCRIPT_MODULE, 1, "", READ),
    NativeCall("torch:UntypedStorage.from_file", 0, "filename", READ),
    NativeCall("safetensors:serialize_file", 1, "filename", REPLACE),
    NativeCall("safetensors:safe_open", 0, "filename", READ),
    NativeCall("tokenizers:Tokenizer.save", 1, "path", REPLACE),
    NativeCall("tokenizers:Tokenizer.from_file", 0, "path", READ),
    NativeCall("h5py:File.__init__", 1, "name", None),
    NativeCall("cv2:imwrite", 0, "filename", REPLACE),
    NativeCall("cv2:imread", 0, "filename", READ),
    NativeCall("pyarrow:memory_map", 0, "path", None),
    NativeCall("pyarrow.parquet:ParquetWriter.__init__", 1, "where", REPLACE),
)


def _place(view: View, path: Any, flags: int) -> Any:
    if not isinstance(path, (str, bytes, os.PathLike)) or "://" in os.fsdecode(path):
        return path
    text = os.fsdecode(path)
    return view.for_reading(text) if flags == READ else view.for_writing(text, flags)


def _diverted_call(view: View, call: NativeCall, real: Any) -> Any:
    def diverted(*args: Any, **kwargs: Any) -> Any:
        flags, at = call.flags, call.position
        if flags is None:
            flags = MODES.get((args[at + 1] if len(args) > at + 1 else kwargs.get("mode")) or "r", UPDATE)
        if len(args) > at:
            args = (*args[:at], _place(view, args[at], flags), *args[at + 1 :])
        elif call.keyword in kwargs:
            kwargs[call.keyword] = _place(view, kwargs[call.keyword], flags)
        return real(*args, **kwargs)

    return diverted


def _diverted_sqlite(view: View, real: Any) -> Any:
    """Experiment trackers keep their runs in SQLite files."""
    from urllib.parse import quote, unquote

    def private(path: str) -> str:
        if path in ("", ":memory:"):
            return path
        if os.path.exists(path + "-wal"):
            view.for_writing(path + "-wal", os.O_RDWR)
        return view.for_writing(path, UPDATE)

    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        if not name.startswith("file:"):
            return real(private(name), *args, **kwargs)
        path, _, query = name[len("file:") :].partition("?")
        if "mode=ro" in query or "mode=memory" in query or "immutable=1" in query:
            return real(database, *args, **kwargs)
        return real(f"file:{quote(private(unquote(path)))}?{query}", *args, **kwargs)

    return connect


def divert(config: dict[str, Any]) -> None:
    folder = config["folder"]
    unprotected = [*(f"{folder}/{name}" for name in ("out", "tmp", "samples", "computing")), "/sys"]
    unprotected += config["unprotected"]
    view = View(f"{folder}/mirror", unprotected, config["overlaid"])
    divert_files(view, config["mounted"])
    for call in CALLS:
        patch("trial", call.target, functools.partial(_diverted_call, view, call), optional=True)
    patch("trial", "sqlite3.dbapi2:connect", functools.partial(_diverted_sqlite, view))


def mkdir(config: str, args: list[str]) -> None:
    """The `mkdir` that a wrapper finds first on its PATH, so that Python then sees the folder."""
    divert(json.loads(config))
    try:
        for before, word in zip(["", *args], args):
            if not word.startswith("-") and before not in ("-m", "--mode"):
                os.makedirs(word, exist_ok=True)
    except OSError as error:
        sys.exit(f"mkdir (in a cpulaunch trial): {error}")


def install(config: dict[str, Any]) -> None:
    try:
        divert(config)
    except Exception as error:
        # Other features may fail and let the script run. Without this one it might write for real.
        say(f"cannot protect files in this Python, so the trial stops ({error!r})")
        os._exit(UNSAFE)
