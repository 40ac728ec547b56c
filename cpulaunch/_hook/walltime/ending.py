"""Ends a script that has no handler for a signal, at a moment when no checkpoint is half written."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time

from ..core.safety import repeat, say
from ..core.steps import on_backward
from .saves import has_unfinished_file, in_save_function, is_draft, may_be_checkpoint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

POLL_SECONDS = 0.05
# Without a backward pass to end at, wait for a pause: one checkpoint may be several files.
IDLE_SECONDS = 2.0
IDLE_AFTER_SAVE_SECONDS = 5.0


class SafeEnding:
    """Costs nothing until `request`."""

    def __init__(self, patience: float, before_exit: Callable[[], None]) -> None:
        self.signal: int | None = None
        self.saved_at = -IDLE_AFTER_SAVE_SECONDS
        self._patience, self._before_exit = patience, before_exit
        self._requested_at = self._not_before = self._longest_pause = 0.0
        self._postponed = 0
        self._outlasted: list[int] = []
        self._saved_paths: set[str] = set()
        self._lock = threading.RLock()  # no save may begin between the last check and the exit

    def wait(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + seconds)

    def stop_waiting(self) -> None:
        self._not_before = 0.0

    def outlast(self, pid: int) -> None:
        self._outlasted.append(pid)

    def forget(self) -> None:
        """In a forked child, which the signal was not meant for."""
        self.signal, self._outlasted = None, []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        self._postponed += 1
        try:
            yield
        finally:
            self._postponed -= 1

    def request(self, number: int) -> None:
        if self.signal is not None:
            return
        self.signal, self._requested_at = number, time.monotonic()
        sys.addaudithook(self._audit)
        # There a rank has saved all that belongs to the last step, and no other can finish the next.
        on_backward(lambda loss: self.end_if_safe())
        # At interpreter shutdown no thread starts, and none is needed.
        with contextlib.suppress(RuntimeError):
            repeat(self._end_if_idle)

    def before_save(self, path: str) -> None:
        if self.signal is None:
            return
        with self._lock:
            # For a script that saves too often for that pause. Once its files repeat, all its pauses
            # have been seen, and the long ones lie between checkpoints.
            pause = time.monotonic() - self.saved_at if self._saved_paths else 0
            self._longest_pause = max(self._longest_pause, pause)
            if (path in self._saved_paths or self._overdue()) and pause >= self._longest_pause / 2:
                self.end_if_safe(asking=threading.get_ident())
            self._saved_paths.add(path)
            self.saved_at = time.monotonic()

    def end_if_safe(self, asking: int | None = None) -> None:
        """`asking` is a thread that is about to save, and has not begun."""
        with self._lock:
            if self.signal is None or self._postponed or time.monotonic() < self._not_before:
                return
            if self._is_saving(asking):
                return
            say(f"ending the script between saves, on {signal.Signals(self.signal).name}")
            self.end(self.signal)

    def end(self, number: int) -> None:
        self._before_exit()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(128 + number)

    def _overdue(self) -> bool:
        return time.monotonic() > self._requested_at + self._patience

    def _is_saving(self, asking: int | None = None) -> bool:
        if any(os.path.exists(f"/proc/{pid}/exe") for pid in self._outlasted):  # a zombie has none
            return True
        # An open file is only a hint: it may be a cache that the script never closes.
        return in_save_function(asking) or (not self._overdue() and has_unfinished_file())

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            path = os.fsdecode(args[0])
            if may_be_checkpoint(path, args[2]) and not is_draft(path):
                self.before_save(path)

    def _end_if_idle(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._is_saving():
                self.saved_at = now
            elif now > max(self._requested_at + IDLE_SECONDS, self.saved_at + IDLE_AFTER_SAVE_SECONDS):
                self.end_if_safe()
        return POLL_SECONDS
