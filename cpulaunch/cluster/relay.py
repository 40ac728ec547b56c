"""Copies the output of other nodes to the head's streams, in whole lines."""

from __future__ import annotations

import contextlib
import os
import select
import selectors
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass

CHUNK_BYTES = 1 << 16
QUIET_SECONDS = 1.0
STDOUT, STDERR = 1, 2


@dataclass
class _Stream:
    pid: int
    destination: int
    unfinished: bytes = b""


class Relay(threading.Thread):
    """A thread, so that a slow reader of the output holds up the ranks but not signals or heartbeats."""

    def __init__(self, processes: Sequence[subprocess.Popen[bytes]]) -> None:
        super().__init__(daemon=True)
        self.last_error: dict[int, str] = {}  # by pid
        self._copying, self._copies = False, 0
        self._selector = selectors.DefaultSelector()
        for process in processes:
            for pipe, destination in ((process.stdout, STDOUT), (process.stderr, STDERR)):
                if pipe:
                    self._selector.register(pipe, selectors.EVENT_READ, _Stream(process.pid, destination))

    def run(self) -> None:
        while self._selector.get_map():
            for key, _ in self._selector.select():
                data = os.read(key.fd, CHUNK_BYTES)
                self._copying = True
                self._copy(key.data, data)
                self._copying, self._copies = False, self._copies + 1
                if not data:
                    self._selector.unregister(key.fileobj)

    def drain(self) -> None:
        """Returns when all streams have ended or are quiet, however slowly the output is being read."""
        copied = -1
        while self.is_alive() and (self._copying or copied != self._copies):
            copied = self._copies
            self.join(QUIET_SECONDS)

    def _copy(self, stream: _Stream, data: bytes) -> None:
        pending = stream.unfinished + data
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if not data or len(pending) - end > CHUNK_BYTES:
            end = len(pending)
        lines, stream.unfinished = pending[:end], pending[end:]
        if stream.destination == STDERR and lines.strip():
            self.last_error[stream.pid] = lines.strip().splitlines()[-1][-300:].decode(errors="replace")
        with contextlib.suppress(OSError):  # a closed pipe must not end the job
            _write_lines(stream.destination, lines)


def _write_lines(descriptor: int, lines: bytes) -> None:
    """In pieces that a pipe takes at once, since the launcher's own words go there too."""
    while lines:
        end = lines.rfind(b"\n", 0, select.PIPE_BUF) + 1 or lines.find(b"\n") + 1 or len(lines)
        lines = lines[os.write(descriptor, lines[:end]) :]
