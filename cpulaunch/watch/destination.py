"""Where a report goes. Checked before the job starts, since a mistake found at its end loses the report."""

from __future__ import annotations

import os
from pathlib import Path

from cpulaunch.errors import UserError, shown

FORMAT = "cpulaunch-watch"  # near the top of both kinds of report


def checked_report_path(name: str, tag: str = "") -> Path:
    path = Path(os.path.expanduser(name))
    path = Path(os.path.realpath(path.with_name(path.stem + tag + path.suffix)))
    try:
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
            raise UserError(f"--report: cannot write in {shown(str(path.parent), 200)}; create it, or name another")
        if path.exists() and not (path.is_file() and _is_report_or_empty(path)):
            raise UserError(f"--report: {shown(name, 200)} exists and is not a report; choose another name")
    except OSError as error:
        raise UserError(f"--report: {shown(name, 200)}: {error.strerror}; choose another name") from None
    return path


def _is_report_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(400)
    return not head or FORMAT.encode() in head
