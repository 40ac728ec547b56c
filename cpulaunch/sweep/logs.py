"""A run's log: written so that a gap is noticed, and read from the end for its last line and its metric."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cpulaunch.errors import shown
from cpulaunch.trials.measurement import read_number

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CUT_NUMBER = re.compile(r"[\d.]+[eE][-+]?\d+|[1-9]\d{0,2}(,\d{3})+(?!\d)")


class Log(io.FileIO):
    """One attempt's part. The supervisor writes it, since `logging` and most programs hide their write errors."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "a")
        self.whole_from = self.tell()  # nothing is missing after this offset
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.whole_from, self.error = self.tell(), error
            raise

    def close(self) -> None:
        end = 0 if self.closed else self.tell()
        try:
            super().close()
        except OSError as error:  # as late as this, NFS tells of a full disk
            self.whole_from, self.error = end, error


class Metric(NamedTuple):
    value: float | None
    problem: str = ""  # why there is none


def lines_from_the_end(path: str, first: int = 0) -> Iterator[str]:
    """Back to the offset `first`. Each redraw of a progress bar is a line. Nothing for a log that has been deleted."""
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        end, rest = file.seek(0, os.SEEK_END), b""
        while end > first:
            start = file.seek(max(end - _BLOCK, first))
            lines = re.split(rb"[\r\n]", file.read(end - start) + rest)
            end, rest = start, lines.pop(0)[:_LONGEST_LINE] if start > first else b""
            yield from (_COLOUR.sub("", line.decode(errors="replace")) for line in reversed(lines) if line.strip())


def last_metric(path: str, pattern: re.Pattern[str], first: int = 0) -> Metric:
    """No value also where the last match is `nan`: an earlier one would hide that the run diverged."""
    for line in lines_from_the_end(path, first):
        for found in list(pattern.finditer(line))[-1:]:
            text = found[1] or ""
            whole = _CUT_NUMBER.match(line, found.start(1) + text.startswith(("-", "+")))
            if whole and whole.end() > found.end(1):
                return Metric(None, f"the group takes only {shown(text)} of {shown(whole[0])}")
            value = read_number(text)
            return Metric(value, f"{shown(text)} is no finite number" * (value is None))
    return Metric(None, "nothing matches in the log of its last attempt")
