"""Stands between stop signals and the script, which still sees its own handlers through `signal`."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time

from ..core.patching import patch
from ..core.safety import is_training
from .ending import SafeEnding
from .work import Work

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# The scheduler and the launcher may both send a signal. The script's handler runs once.
REPEAT_SECONDS = 2.0
# After the scheduler's own TERM, the launcher needs a moment to tell preemption from a cancel.
WARNING_MAY_FOLLOW_SECONDS = 5.0


class Handlers:
    def __init__(self, warning: int, stop_signals: list[int], time_to_save: float, work: Work) -> None:
        self.warning, self.time_to_save, self.work = warning, time_to_save, work
        self.stop_signal: int | None = None  # the first that has come
        self.trainings = 0  # that are running, and will save and end by themselves
        self.ending = SafeEnding(time_to_save, work.report)
        self._stop_signals = stop_signals
        self._script_has_heard = False
        self._set_handler, self._get_handler = signal.signal, signal.getsignal
        self._handlers: dict[int, Any] = {}  # the script's
        self._arrived_at: dict[int, float] = {}
        self._running: set[int] = set()
        self._held: list[int] = []
        self._open_saves = 0
        self._patched = False

    @property
    def stop_requested(self) -> bool:
        return self.stop_signal is not None

    @property
    def script_may_stop(self) -> bool:
        """Whether the script's own code may know of the signal."""
        return self.stop_requested and (self._script_has_heard or "cpulaunch" in sys.modules)

    @property
    def intercepting(self) -> bool:
        return bool(self._handlers)

    def intercept(self) -> None:
        if self.intercepting or threading.current_thread() is not threading.main_thread():
            return
        for number in {*self._stop_signals, signal.SIGINT}:
            self._handlers[number] = self._get_handler(number)
            if self._handlers[number] not in (None, signal.SIG_IGN):
                self._set_handler(number, self._arrive)
        if not self._patched:
            self._patched = True
            patch("walltime", "signal:signal", lambda _: lambda signalnum, handler: self._signal(signalnum, handler))
            patch("walltime", "signal:getsignal", lambda _: lambda signalnum: self._getsignal(signalnum))
            os.register_at_fork(after_in_child=self._restore_in_child)
            atexit.register(self._shield_shutdown)

    def _shield_shutdown(self) -> None:
        """Python drops its handlers before it closes files and unloads torch. A finished script would die there."""
        for number in self._handlers.keys() & self._stop_signals:
            self._set_handler(number, signal.SIG_IGN)

    def _restore_in_child(self) -> None:
        handlers, self._handlers, self._held = self._handlers, {}, []
        for number, handler in handlers.items():
            if handler is not None:
                self._set_handler(number, handler)
        self.ending.forget()

    def _signal(self, signalnum: int, handler: Any) -> Any:
        if signalnum not in self._handlers or not (callable(handler) or handler == signal.SIG_DFL):
            replaced = self._set_handler(signalnum, handler)
        else:
            replaced = self._set_handler(signalnum, self._arrive)
        if signalnum in self._handlers:
            replaced, self._handlers[signalnum] = self._handlers[signalnum], handler
        return replaced

    def _getsignal(self, signalnum: int) -> Any:
        return self._handlers[signalnum] if signalnum in self._handlers else self._get_handler(signalnum)

    def end_after_handler(self) -> None:
        """The script's handler has saved, and would now train on until the scheduler kills it."""
        self.ending.stop_waiting()
        self.ending.request(self.warning)

    @contextlib.contextmanager
    def saving(self, path: str | None) -> Iterator[None]:
        """Holds back the script's handlers, which would exit or save again in the middle of this save.

        `path` is empty where it is not known, and None where nothing is stored.
        """
        if path:
            self.ending.before_save(path)
        here = threading.current_thread() is threading.main_thread()
        self._open_saves += here
        try:
            yield
            if path is not None:
                self.work.note_save()
        finally:
            self.ending.saved_at = time.monotonic()
            self._open_saves -= here
            while here and self._held and not self._open_saves:
                self._run_handler(self._held.pop(0), sys._getframe())

    def _arrive(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        if not self.stop_requested and number in self._stop_signals:
            self.stop_signal, self.work.warned = number, True
            # The import tells of a should_stop() that the script may not have reached yet.
            if self.trainings or "cpulaunch" in sys.modules:
                self.ending.wait(self.time_to_save)
        if number in self._stop_signals:
            self.work.report()
        if not callable(self._handlers.get(number)):
            self._arrive_unhandled(number)
        elif now >= self._arrived_at.get(number, -REPEAT_SECONDS) + REPEAT_SECONDS:
            self._arrived_at[number] = now
            if self._open_saves:
                self._held += [] if number in self._held else [number]
            elif number not in self._running:
                self._run_handler(number, frame)

    def _arrive_unhandled(self, number: int) -> None:
        if number in self._running:
            # The handler has put back the default and signalled itself, in order to die.
            self.ending.request(number)
            self.ending.stop_waiting()
            return
        if callable(self._handlers.get(self.warning)):
            self.ending.wait(WARNING_MAY_FOLLOW_SECONDS)
        if not is_training():  # a wrapper passes the signal on, and outlasts the script
            for pid in _pythons_that_handle(number):
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
                    self.ending.outlast(pid)
        self.ending.request(number)

    def _run_handler(self, number: int, frame: Any) -> None:
        handler = self._handlers[number]
        if not callable(handler):
            return
        self.ending.wait(self.time_to_save)
        self._running.add(number)
        self._script_has_heard |= type(handler).__name__ != "_HandlersCompose"  # Lightning's
        try:
            with self.ending.postponed():
                handler(number, frame)
        finally:
            self._running.discard(number)
        if self.ending.signal == number and not callable(self._handlers[number]):
            self.ending.end_if_safe()


def _pythons_that_handle(number: int) -> list[int]:
    """The topmost ones among this process's descendants. DataLoader workers block the signal, and are left out."""
    children: dict[int, list[tuple[int, bool]]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status", encoding="utf-8", errors="replace") as file:
            status = dict(line.partition(":")[::2] for line in file)
            heard = int(status["SigCgt"], 16) & ~int(status["SigBlk"], 16) & 1 << number - 1
            python = os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
            children.setdefault(int(status["PPid"]), []).append((int(pid), bool(heard) and python))
    below = children.pop(os.getpid(), [])
    for member, handles in below:
        below += [] if handles else children.pop(member, [])
    return [member for member, handles in below if handles]
