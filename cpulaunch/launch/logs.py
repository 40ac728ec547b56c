"""The files of --log-dir."""

from __future__ import annotations

import os
from typing import BinaryIO

from cpulaunch.errors import UserError, shown


def open_logs(folder: str | None, label: str, attempt: int) -> list[BinaryIO | None]:
    """For stdout and stderr. They are appended to, so that no run costs an earlier one its log."""
    if folder is None:
        return [None, None]
    stem = os.path.join(folder, label.replace(" ", "") + (f".restart{attempt}" if attempt else ""))
    try:
        os.makedirs(folder, exist_ok=True)
        return [open(f"{stem}.{ending}", "ab", buffering=0) for ending in ("out", "err")]
    except OSError as error:
        raise UserError(f"--log-dir: cannot write in {shown(folder, 200)}: {error.strerror}; choose another") from None
