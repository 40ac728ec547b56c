"""Relays the ranks' output: whole lines, tagged, and without ever blocking the supervisor."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import select
import threading
import time
from typing import BinaryIO

# A rank that writes faster than our reader reads is paused past this much, as it would be by a pipe.
BACKLOG_BYTES = 1 << 20
_LONGEST_LINE = 1 << 20
PARTIAL_LINE_SECONDS = 0.5
_LAST_LINES = 12
_PIECES = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)|[^\r\n]+")


class Sink:
    """Our stdout or stderr. A thread writes to it, since a reader may stall and signals must not."""

    def __init__(self, descriptor: int, wake: int) -> None:
        self.is_terminal = os.isatty(descriptor)
        self._descriptor, self._wake = descriptor, wake
        self._queue: collections.deque[bytes] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self.backlog = 0
        self.open_line: object = None  # the source whose line is unfinished
        self.redrawing = False  # that line is a progress bar, which may be drawn over
        self.at_line_start = False

    def write(self, data: bytes) -> None:
        with self._changed:
            self._queue.append(data)
            self.backlog += len(data)
            self._changed.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._drain, daemon=True)
            self._thread.start()

    def end_line(self) -> bytes:
        """What must be written before another source starts a line."""
        if self.open_line is None:
            return b""
        self.open_line = None
        return b"\r\x1b[K" if self.redrawing and self.is_terminal else b"\n"

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data = b"".join(self._queue)
                self._queue.clear()
            self._write_all(memoryview(data))
            with self._changed:
                awaited = self.backlog > BACKLOG_BYTES
                self.backlog -= len(data)
            if awaited:
                with contextlib.suppress(OSError):
                    os.write(self._wake, b"\0")

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                return  # a closed pipe or a full disk loses output, not the training


class Stream:
    """One output stream of one rank."""

    def __init__(self, sink: Sink | None, tag: str, log: BinaryIO | None) -> None:
        self.sink, self._tag, self._log = sink, tag.encode(), log
        self._pending = b""
        self._bar = False  # the last piece ended in a carriage return
        self._last: collections.deque[bytes] = collections.deque(maxlen=_LAST_LINES)
        self.flush_at: float | None = None

    def feed(self, data: bytes) -> None:
        if self._log:
            with contextlib.suppress(OSError):
                self._log.write(data)
        data = self._pending + data
        # A carriage return at the very end may be half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._pending = data[end:]
        self._emit(data[:end])
        if not self._pending:
            self.flush_at = None
        elif self._bar and not self._pending.endswith(b"\r"):
            self.flush()
        elif (end or self.flush_at is None) and self.sink and (self.sink.is_terminal or not self._tag):
            self.flush_at = time.monotonic() + PARTIAL_LINE_SECONDS  # a prompt, or a row of dots

    def flush(self) -> None:
        pending, self._pending, self.flush_at = self._pending, b"", None
        self._emit(pending)

    def close(self) -> None:
        self.flush()
        if self.sink and self.sink.open_line is self and self._tag:
            self.sink.open_line = None
            self.sink.write(b"\n")
        if self._log:
            self._log.close()

    def last_lines(self) -> list[str]:
        return [line.decode(errors="replace").rstrip()[:300] for line in self._last if line.strip()]

    def _emit(self, data: bytes) -> None:
        if not data:
            return
        self._last.extend(line.rstrip().rpartition(b"\r")[2] for line in data[-8192:].rstrip().split(b"\n"))
        sink = self.sink
        if sink is None:
            return
        parts = [b"" if sink.open_line is self else sink.end_line()]
        continuing = sink.open_line is self and not sink.at_line_start
        for piece in _PIECES.findall(data) if b"\r" in data else data.splitlines(keepends=True):
            # A bare line end gets no tag where it only finishes or restarts a bar.
            bare = piece == b"\r" or (self._bar and not piece.strip(b"\r\n"))
            parts += [piece] if continuing or bare else [self._tag, piece]
            continuing = False
            self._bar = piece.endswith(b"\r") or (self._bar and not piece.endswith(b"\n"))
        sink.open_line = None if data.endswith(b"\n") else self
        sink.at_line_start, sink.redrawing = data.endswith(b"\r"), self._bar
        sink.write(b"".join(parts))


def open_sinks(wake: int) -> tuple[Sink, Sink]:
    """Sinks for stdout and stderr: one for both where they are the same file, so that lines cannot mix."""
    out = Sink(1, wake)
    with contextlib.suppress(OSError):
        if os.path.sameopenfile(1, 2):
            return out, out
    return out, Sink(2, wake)
