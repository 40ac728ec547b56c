"""Sends through the overlay the libraries that open files in native code."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..imports import after_import
from .overlay import Overlay

READ = os.O_RDONLY
REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATE = os.O_RDWR | os.O_CREAT
MODES = {"r": READ, "rb": READ, "w": REPLACE, "wb": REPLACE, "r+": os.O_RDWR}


class NativeCall(NamedTuple):
    module: str
    attribute: str
    position: int
    keyword: str
    flags: int | None  # None: the argument after the path, `mode`, says


CALLS = (
    NativeCall("torch", "_C.PyTorchFileWriter.__init__", 1, "", REPLACE),
    NativeCall("torch", "_C.PyTorchFileReader.__init__", 1, "", READ),
    NativeCall("torch", "_C.ScriptModule.save", 1, "filename", REPLACE),
    NativeCall("torch", "_C.ScriptModule._save_for_mobile", 1, "filename", REPLACE),
    NativeCall("torch", "_C.ScriptFunction.save", 1, "filename", REPLACE),
    NativeCall("torch", "_C.import_ir_module", 1, "", READ),
    NativeCall("torch", "UntypedStorage.from_file", 0, "filename", READ),
    NativeCall("safetensors", "serialize_file", 1, "filename", REPLACE),
    NativeCall("safetensors", "safe_open", 0, "filename", READ),
    NativeCall("h5py", "File.__init__", 1, "name", None),
    NativeCall("cv2", "imwrite", 0, "filename", REPLACE),
    NativeCall("cv2", "imread", 0, "filename", READ),
    NativeCall("pyarrow", "memory_map", 0, "path", None),
    NativeCall("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", REPLACE),
)


def _place(view: Overlay, path: Any, flags: int) -> Any:
    if not isinstance(path, (str, bytes, os.PathLike)) or "://" in os.fsdecode(path):
        return path
    text = os.fsdecode(path)
    return view.for_reading(text) if flags == READ else view.for_writing(text, flags)


def _divert(view: Overlay, call: NativeCall, module: Any) -> None:
    *owners, name = call.attribute.split(".")
    owner = functools.reduce(lambda holder, part: getattr(holder, part, None), owners, module)
    real = getattr(owner, name, None)
    if real is None:  # Not in this version of the library.
        return

    @functools.wraps(real, updated=())
    def diverted(*args: Any, **kwargs: Any) -> Any:
        flags = call.flags
        if flags is None:
            mode = args[call.position + 1] if len(args) > call.position + 1 else kwargs.get("mode")
            flags = MODES.get(mode or "r", UPDATE)
        if len(args) > call.position:
            args = (
                *args[: call.position],
                _place(view, args[call.position], flags),
                *args[call.position + 1 :],
            )
        elif call.keyword in kwargs:
            kwargs[call.keyword] = _place(view, kwargs[call.keyword], flags)
        return real(*args, **kwargs)

    static = isinstance(owner, type) and call.position == 0
    setattr(owner, name, staticmethod(diverted) if static else diverted)


def _divert_sqlite(view: Overlay, module: Any) -> None:
    """Experiment trackers keep their runs in SQLite files."""
    from urllib.parse import quote, unquote

    real = module.connect

    def private(path: str) -> str:
        if path in ("", ":memory:"):
            return path
        if os.path.exists(path + "-wal"):
            view.for_writing(path + "-wal", os.O_RDWR)
        return view.for_writing(path, UPDATE)

    @functools.wraps(real)
    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        if not name.startswith("file:"):
            return real(private(name), *args, **kwargs)
        path, _, query = name[len("file:") :].partition("?")
        if "mode=ro" in query or "mode=memory" in query or "immutable=1" in query:
            return real(database, *args, **kwargs)
        return real(f"file:{quote(private(unquote(path)))}?{query}", *args, **kwargs)

    module.connect = module.dbapi2.connect = connect


def divert_libraries(view: Overlay) -> None:
    for call in CALLS:
        after_import(call.module, functools.update_wrapper(functools.partial(_divert, view, call), _divert))
    after_import("sqlite3", lambda module: _divert_sqlite(view, module))


def keep_temporary_files_in(folder: str) -> None:
    """Temporary files must be real, for sockets and compilers. In the trial's folder they go with it.

    TMPDIR itself stays, since jobs stage their data there.
    """

    def redirect(tempfile: Any) -> None:
        real: Callable[..., Any] = tempfile._sanitize_params

        def sanitize(prefix: Any, suffix: Any, dir: Any) -> Any:
            prefix, suffix, dir, kind = real(prefix, suffix, dir)
            if os.fsdecode(dir) == tempfile.gettempdir():
                dir = os.fsencode(folder) if kind is bytes else folder
            return prefix, suffix, dir, kind

        tempfile._sanitize_params = sanitize

    after_import("tempfile", redirect)
