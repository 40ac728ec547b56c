"""Reads a file that a user typed, whichever editor saved it."""

from __future__ import annotations

import codecs
import os

from cpulaunch.errors import UserError

MAX_BYTES = 4 << 20


def read_text(path: str | os.PathLike[str], what: str, limit: int = MAX_BYTES) -> str:
    """The text with plain newlines and no byte order mark. `what` names the file in errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"cannot read the {what} {os.fspath(path)!r}: {error.strerror}; check the path") from None
    if len(data) > limit:
        raise UserError(f"the {what} {os.fspath(path)!r} is over {limit >> 10} KiB; check that it is the right file")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"the {what} {os.fspath(path)!r} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
