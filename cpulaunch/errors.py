"""The one error that users see."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable

BAD_INPUT = 2
CANNOT_EXECUTE = 126
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class UserError(Exception):
    """Something that the user can fix. The message is one line: the cause, then the fix."""

    def __init__(self, message: str, status: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status


def explained(error: UserError | OSError) -> UserError:
    """What the system refuses, such as a full disk, is no fault to show a traceback for."""
    if isinstance(error, UserError):
        return error
    try:
        os.getcwd()
    except FileNotFoundError:
        return UserError("the working directory has been deleted; cd to one that exists")
    where = f"{shown(str(error.filename), 200)}: " if error.filename else ""
    fix = "; make room, or write to another disk" if error.errno in DISK_FULL else ""
    return UserError(f"{where or (fix and 'cannot write: ')}{error.strerror or error}{fix}", 1)


def shown(text: str, limit: int = 60) -> str:
    """The user's text, quoted and cut so that a message stays one short line."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def nearest(word: str, known: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word[:100], list(known), n=1)), None)
