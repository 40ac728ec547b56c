"""Reads the files that users type, and writes ours."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from cpulaunch.errors import UserError

MAX_BYTES = 4 << 20


def cache_folder(environ: Mapping[str, str]) -> str:
    return os.path.join(environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cpulaunch")


def read_text(path: str | os.PathLike[str], what: str, limit: int = MAX_BYTES) -> str:
    """The text with plain newlines and no byte order mark. `what` names the file in errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"cannot read the {what} {os.fspath(path)!r}: {error.strerror}; check the path") from None
    if len(data) > limit:
        raise UserError(f"the {what} {os.fspath(path)!r} is over {limit >> 10} KiB; check that it is the right file")
    text = data.decode() if data.isascii() else _decoded(data)  # the library takes longer to import than a launch
    if "\0" in text:
        raise UserError(f"the {what} {os.fspath(path)!r} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(data: bytes) -> str:
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def write_atomically(path: str | os.PathLike[str], text: str, mode: int = 0o666) -> None:
    """A reader, or a crash, sees the old file or the new one. `mode` is for a new file; an old one keeps its own."""
    if os.path.exists(path) and not os.path.isfile(path):  # /dev/stdout or a pipe
        with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            stream.write(text)
        return
    path = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(path), f".cpulaunch-{os.urandom(4).hex()}.tmp")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(draft, os.stat(path).st_mode & 0o777)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
