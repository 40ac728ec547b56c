"""Tells the launcher whether this run has saved anything, and how much it has done since.

The config names two files. `saved` is created once a process has written more than logs. `unsaved` holds the steps
and seconds since the last such write; that it exists shows that a Python has been watched at all.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time

from ..core.safety import is_main, is_training
from ..core.steps import on_backward, on_step, progress
from .saves import is_draft, is_log, may_be_checkpoint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_REPORTS = (".png", ".jpg", ".svg", ".pdf", ".html", ".yaml", ".yml", ".md")  # of a script that trains
_REPORT_WORDS = ("metric", "history", "log")  # in the name of a JSON file
_STARTS = frozenset({"subprocess.Popen", "os.system"})
_EVENTS = _STARTS | {"open", "os.rename", "sqlite3.connect"}
_MAX_FILES = 1000


def _steps() -> int:
    return progress.steps or progress.backwards


class Work:
    def __init__(self, files: dict[str, str] | None) -> None:
        self.warned = False
        self._files = files
        self._marked = self._paused = self._starts_programs = False
        self._saved = 0, time.monotonic()  # the steps and the time at the last save
        self._written: dict[str, tuple[int, float]] = {}  # the same for files that may turn out to be temporary
        self._read: set[str] = set()
        if files:
            # Listening makes them counted. Backward passes stand in for steps until an optimizer shows up.
            unsubscribe = on_backward(lambda loss: None)
            on_step(lambda optimizer: unsubscribe() if progress.steps == 1 else None)
            sys.addaudithook(self._audit)
            atexit.register(self.report)

    def note_save(self, counts: bool = True) -> None:
        """Unless it `counts`, it does not bring the job nearer to its end."""
        if not self._paused:
            self._saved = _steps(), time.monotonic()
            if counts:
                self._mark()
            if self.warned:
                self.report()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def _mark(self) -> None:
        if self._files and not self._marked:
            with self.paused(), contextlib.suppress(OSError), open(self._files["saved"], "a"):
                self._marked = True

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self._paused:  # most are calls of id()
            return
        if event in _STARTS:
            self._starts_programs = True
            return
        name, flags = args[event == "os.rename"], args[2] if event == "open" else os.O_RDWR
        if not isinstance(name, (str, bytes, os.PathLike)):
            return
        path = os.fsdecode(name)
        if not flags & (os.O_WRONLY | os.O_RDWR):
            # Results that the script reads before it adds to them tell it where to go on.
            if is_log(path) and len(self._read) < _MAX_FILES and path not in self._written and os.path.isfile(path):
                self._read.add(path)
        elif "__pycache__" not in path and "/.cache/" not in path and not is_draft(path):
            self._written.pop(path, None)
            state = path in self._read or may_be_checkpoint(path, flags)
            state &= event != "open" or not (os.path.isdir(path) or os.path.basename(path).startswith("tmp"))
            # A handler or a helper process may end with no time for a report.
            if state and not _is_report(path) and (self.warned or not (is_main() or is_training())):
                self.note_save()
            self._written[path] = (_steps() if state else -1), time.monotonic()
            if len(self._written) > _MAX_FILES:
                self._written.pop(next(iter(self._written)), None)

    def report(self) -> None:
        if not self._files:
            return
        steps = _steps()
        # What is written before the first step, such as the settings, is written by every run.
        kept = [
            when
            for path, when in list(self._written.items())
            if when[0] >= bool(steps) and os.path.exists(path) and not (steps and _is_report(path))
        ]
        if kept or ("CPULAUNCH_RUN" in os.environ and is_main() and not self.warned):  # a sweep keeps finished runs
            self._mark()
        # A wrapper cannot speak for what it has started.
        if self.warned and (is_training() or (is_main() and (steps or not self._starts_programs))):
            saved_steps, saved_at = max([self._saved, *kept])
            speaks = os.environ.get("RANK", "0") == "0" and (
                is_training() or not os.path.exists(self._files["unsaved"])
            )
            with (
                self.paused(),
                contextlib.suppress(OSError),
                open(self._files["unsaved"], "w" if speaks else "a") as file,
            ):
                file.write(f"{steps - saved_steps} {time.monotonic() - saved_at:.0f}" * speaks)


def _is_report(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name.endswith(_REPORTS) or (name.endswith(".json") and any(word in name for word in _REPORT_WORDS))
