"""Relays the output of ranks and of other nodes: whole lines, tagged, and without ever blocking the supervisor."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import re
import select
import selectors
import threading
import time
from collections.abc import Collection
from functools import partial
from typing import BinaryIO

from cpulaunch import console
from cpulaunch.errors import shown

# A rank that writes faster than our reader reads is paused past this much, as it would be by a pipe.
_BACKLOG_BYTES = 1 << 20
_LONGEST_LINE = 1 << 20
_PARTIAL_LINE_SECONDS = 0.5
_LAST_LINES = 12
_DRAIN_READS = 64  # more than a pipe holds; a child's child may write on for ever
_PIECES = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)|[^\r\n]+")


class Sink:
    """Our stdout or stderr. A thread writes to it, since a reader may stall and signals must not."""

    def __init__(self, descriptor: int, wake: int) -> None:
        self.is_terminal = os.isatty(descriptor)
        self.descriptor, self._wake = descriptor, wake
        self._queue: collections.deque[bytes] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._has_failed = False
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
                awaited = self.backlog > _BACKLOG_BYTES
                self.backlog -= len(data)
            if awaited:
                with contextlib.suppress(OSError):
                    os.write(self._wake, b"\0")

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self.descriptor, data) :]
            except BlockingIOError:
                select.select([], [self.descriptor], [])
            except OSError as error:  # a closed pipe or a full disk loses output, not the training
                if not self._has_failed and self.descriptor == 1:
                    console.say(f"cannot write to stdout: {error.strerror}; the job goes on without it")
                self._has_failed = True
                return


class Stream:
    """One output stream of one child. Without a sink, only its last lines and its log are kept."""

    def __init__(self, sink: Sink | None, tag: str = "", log: BinaryIO | None = None, *, remote: bool = False) -> None:
        """A `remote` one comes over the network, where a pause in the middle of a line is no prompt."""
        self.sink, self.tag, self.log = sink, tag.encode(), log
        self.is_terminal = bool(sink and sink.is_terminal and not remote)
        self._shows_prompts = self.is_terminal or not (tag or remote)
        self._pending = b""
        self._bar = False  # the last piece ended in a carriage return
        self._last: collections.deque[bytes] = collections.deque(maxlen=_LAST_LINES)
        self.flush_at = math.inf

    @property
    def is_backed_up(self) -> bool:
        return bool(self.sink and self.sink.backlog > _BACKLOG_BYTES)

    def feed(self, data: bytes) -> None:
        data = self._pending + data
        # A carriage return at the very end may be half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._pending = data[end:]
        self._emit(data[:end])
        if not self._pending or self.is_backed_up:
            self.flush_at = math.inf
        elif self._bar and not self._pending.endswith(b"\r"):
            self.flush()
        elif (end or self.flush_at == math.inf) and self._shows_prompts:
            self.flush_at = time.monotonic() + _PARTIAL_LINE_SECONDS  # a prompt, or a row of dots

    def flush(self) -> None:
        pending, self._pending, self.flush_at = self._pending, b"", math.inf
        self._emit(pending)

    def close(self) -> None:
        self.flush()
        if self.sink and self.sink.open_line is self and self.tag:
            self.sink.open_line = None
            self.sink.write(b"\n")
        if self.log:
            with contextlib.suppress(OSError):
                self.log.close()

    def last_lines(self) -> list[str]:
        lines = [line for line in (*self._last, self._pending) if line.strip()]
        return [line.decode(errors="replace").rstrip()[:300] for line in lines[-_LAST_LINES:]]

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
            parts += [piece] if continuing or bare else [self.tag, piece]
            continuing = False
            self._bar = piece.endswith(b"\r") or (self._bar and not piece.endswith(b"\n"))
        sink.open_line = None if data.endswith(b"\n") else self
        sink.at_line_start, sink.redrawing = data.endswith(b"\r"), self._bar
        sink.write(b"".join(parts))


class Relay:
    """Copies children's streams to our own, as a part of the supervisor's loop."""

    def __init__(self, selector: selectors.BaseSelector, wake: int) -> None:
        self._selector = selector
        self._open: dict[int, Stream] = {}  # by the descriptor that it is read from
        self._paused: set[int] = set()
        self._has_lost_logs = False
        self._read_at = 0.0
        self.stdout = Sink(1, wake)
        # One for both where they are the same file, so that lines cannot mix.
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(2, wake)

    def say(self, text: str) -> None:
        """As `console.say`, but in its turn among the children's lines."""
        self.stderr.write(self.stderr.end_line() + console.line(text))

    def add(self, descriptor: int, stream: Stream) -> None:
        os.set_blocking(descriptor, False)
        self._open[descriptor] = stream
        self._listen(descriptor)

    def drain(self, streams: Collection[Stream], *, close: bool = False) -> None:
        """Takes what has been written so far, however slow our reader is."""
        for descriptor in [descriptor for descriptor, stream in self._open.items() if stream in streams]:
            for _ in range(_DRAIN_READS):
                if not self._read(descriptor, pause=False):
                    break
            if close and descriptor in self._open:
                self._close(descriptor)

    @property
    def backlog(self) -> bool:
        return bool(self.stdout.backlog or self.stderr.backlog)

    def is_quiet_for(self, seconds: float) -> bool:
        return not self._paused and time.monotonic() - self._read_at >= seconds

    def poll(self) -> float:
        """Resumes paused streams and shows unfinished lines. Returns when it next has something to do."""
        now, next_at = time.monotonic(), math.inf
        for descriptor, stream in self._open.items():
            if descriptor not in self._paused:
                if stream.flush_at <= now:
                    stream.flush()
                next_at = min(next_at, stream.flush_at)
            elif not stream.is_backed_up:
                self._paused.remove(descriptor)
                self._listen(descriptor)
        return next_at

    def _listen(self, descriptor: int) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, partial(self._read, descriptor))

    def _read(self, descriptor: int, pause: bool = True) -> bool:
        """Whether there may be more to read at once."""
        stream = self._open[descriptor]
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # how a pseudo-terminal ends
        if not data:
            self._close(descriptor)
            return False
        self._read_at = time.monotonic()
        self._log(stream.log, data)
        stream.feed(data)
        if pause and stream.is_backed_up:
            self._selector.unregister(descriptor)
            self._paused.add(descriptor)
        return True

    def _log(self, log: BinaryIO | None, data: bytes) -> None:
        try:
            while log and data:
                data = data[log.write(data) :]
        except OSError as error:
            self.report_lost_logs(os.path.dirname(log.name) if log else "", error)

    def report_lost_logs(self, folder: str, error: OSError) -> None:
        if not self._has_lost_logs:
            self._has_lost_logs = True
            self.say(f"cannot write the logs in {shown(folder, 200)}: {error.strerror}; the job goes on without them")

    def _close(self, descriptor: int) -> None:
        if descriptor not in self._paused:
            self._selector.unregister(descriptor)
        self._paused.discard(descriptor)
        self._open.pop(descriptor).close()
        os.close(descriptor)
