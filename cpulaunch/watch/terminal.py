"""A panel fixed to the foot of the terminal, while the job's own output scrolls above it.

The job keeps the real terminal. A scrolling region keeps its lines out of the panel's rows, and
each redraw is one write that puts the cursor back where it was.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

_SAVE, _RESTORE, _INDEX = "\x1b7", "\x1b8", "\x1bD"
_WHOLE_SCREEN, _ERASE_BELOW, _ERASE_LINE, _PLAIN = "\x1b[r", "\x1b[J", "\x1b[2K", "\x1b[0m"
RELEASE = f"{_SAVE}{_WHOLE_SCREEN}{_RESTORE}{_ERASE_BELOW}"
_MIN_COLUMNS, _MIN_LINES = 40, 12


def is_screen(fd: int) -> bool:
    """Whether it can move its cursor and show block characters."""
    capable = os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")
    return os.isatty(fd) and capable and sys.getfilesystemencoding() == "utf-8"


def in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # not our controlling terminal, so no shell shares it with us
        return os.isatty(fd)


class Footer:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._height = 0
        self._screen: os.terminal_size | None = None

    def room(self) -> tuple[int, int] | None:
        """The columns and lines that the panel may fill; None when it should stay away."""
        if not in_foreground(self._fd):
            return None
        columns, lines = os.get_terminal_size(self._fd)
        if columns < _MIN_COLUMNS or lines < _MIN_LINES:
            return None
        return columns, lines * 2 // 3

    def draw(self, lines: Sequence[str]) -> None:
        screen = os.get_terminal_size(self._fd)
        text = ""
        # The panel only grows, so that the job's output does not jump up and down.
        if screen != self._screen or len(lines) > self._height:
            text = RELEASE if self._height else ""
            self._screen, self._height = screen, len(lines)
            text += _INDEX * self._height + f"\x1b[{self._height}A"
        top = screen.lines - self._height
        text += f"{_SAVE}{_PLAIN}\x1b[1;{top}r"
        for row in range(self._height):
            text += f"\x1b[{top + row + 1};1H{_ERASE_LINE}{lines[row] if row < len(lines) else ''}"
        os.write(self._fd, (text + _RESTORE).encode())

    def release(self) -> None:
        if self._height:
            self._height = 0
            os.write(self._fd, RELEASE.encode())
