"""The watcher's loop: look, show, sleep; and at the end, the verdict and the report."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path

from cpulaunch.console import say
from cpulaunch.watch import dock, summary
from cpulaunch.watch.counters import CounterFolder
from cpulaunch.watch.diagnose.verdict import Verdict, judge
from cpulaunch.watch.frames import Frame
from cpulaunch.watch.history import History
from cpulaunch.watch.report import write_report
from cpulaunch.watch.sampler import Sampler
from cpulaunch.watch.scene import Scene
from cpulaunch.watch.standin import take_default_action

# Compute threads wait for each other, so CPU time taken from one is taken from all. However many
# threads there are to read, the watcher sleeps at least this many times as long as it works,
# unless it is asked to look more often than once a second.
_REST_PER_WORK = 100
_JUDGE_EVERY = 3.0
_FIRST_LOG_LINE = 15.0
# So that a job which the scheduler kills outright still leaves a report.
_SAVE_EVERY = 300.0
_WAKERS = frozenset({signal.SIGCONT, signal.SIGWINCH, signal.SIGTSTP})


class _LiveView:
    def __init__(self, fd: int) -> None:
        self._dock = dock.Dock(fd)
        self._verdict = Verdict(False, Frame(), (), ())
        self._judged_at = 0.0

    def show(self, history: History) -> None:
        from cpulaunch.watch import view

        if history.seconds >= self._judged_at + _JUDGE_EVERY:
            self._judged_at = history.seconds
            self._verdict = judge(history, list(history.recent))
        with contextlib.suppress(OSError):  # the terminal has hung up
            room = self._dock.room()
            if room:
                self._dock.draw(view.ansi_lines(view.panel(history, self._verdict, *room), room[0]))
            else:
                self._dock.release()

    def hide(self) -> None:
        with contextlib.suppress(OSError):
            self._dock.release()


class _LogLines:
    def __init__(self, fd: int, every: float) -> None:
        self._fd = fd
        self._every = every
        self._due = min(every, _FIRST_LOG_LINE)
        self._since_line = Frame()

    def show(self, history: History) -> None:
        self._since_line += history.recent[-1]
        if history.seconds >= self._due and history.views:
            # Judging the whole run, as the log is read afterwards and a killed job gives no verdict.
            line = summary.log_line(history, self._since_line, judge(history, history.timeline.frames))
            _write(self._fd, line)
            self._due = history.seconds + self._every
            self._since_line = Frame()

    def hide(self) -> None:
        """Lines stay."""


class Session:
    def __init__(
        self,
        pid: int,
        scene: Scene,
        *,
        counters: CounterFolder | None,
        report: Path | None,
        interval: float,
        log_every: float,
        fd: int | None,
    ) -> None:
        """`fd` gets the live view or the lines, and the verdict; with None only the report is made."""
        self._history = History(scene)
        self._sampler = Sampler(pid, scene, counters)
        self._report = report
        self._interval = interval
        self._fd = fd
        self._display: _LiveView | _LogLines | None = None
        if fd is not None:
            self._display = _LiveView(fd) if dock.is_screen(fd) else _LogLines(fd, log_every)

    def run(self, is_over: Callable[[], bool], enders: Collection[int] = ()) -> None:
        """Until `is_over()`, asked after each sleep and each SIGCONT, or until a signal of `enders`."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_WAKERS, *enders})
        rest_per_work = _REST_PER_WORK * min(self._interval, 1)
        work = 0.0
        saved_at = 0.0
        started = time.thread_time()
        try:
            while self._glance_for(max(self._interval, work * rest_per_work), is_over, enders):
                self._history.add(self._sampler.sample())
                if self._display:
                    self._display.show(self._history)
                # The first round imports the view.
                if len(self._history.recent) > 1:
                    work += (time.thread_time() - started - work) / 8
                if self._history.seconds >= saved_at + _SAVE_EVERY:
                    saved_at = self._history.seconds
                    self._save(judge(self._history, self._history.timeline.frames), None)
                started = time.thread_time()
        finally:
            if self._display:
                self._display.hide()
        self._history.add(self._sampler.sample())

    def _glance_for(self, seconds: float, is_over: Callable[[], bool], enders: Collection[int]) -> bool:
        """At random moments, so as not to fall in step with the job. Returns whether to go on watching."""
        start = time.monotonic()
        for moment in sorted(random.random() * seconds for _ in range(self._sampler.glances_wanted)):
            if not self._sleep_until(start + moment, is_over, enders):
                return False
            self._sampler.glance()
        return self._sleep_until(start + seconds, is_over, enders)

    def _sleep_until(self, deadline: float, is_over: Callable[[], bool], enders: Collection[int]) -> bool:
        while not is_over():
            left = deadline - time.monotonic()
            if left <= 0:
                return True
            woken = signal.sigtimedwait({*_WAKERS, *enders}, left)
            number = woken.si_signo if woken else None
            if number in enders:
                break
            if number in (signal.SIGTSTP, signal.SIGWINCH) and self._display:
                self._display.hide()
            if number == signal.SIGTSTP:
                take_default_action(signal.SIGTSTP)
        return False

    def conclude(self, status: int | None) -> None:
        """`status` is the job's, negative for a signal; None where it is not known."""
        verdict = judge(self._history, self._history.timeline.frames)
        saved = self._save(verdict, status)
        if self._fd is not None:
            _write(self._fd, summary.verdict_text(self._history, verdict))
        if saved:
            say(f"wrote the report {self._report}")

    def _save(self, verdict: Verdict, status: int | None) -> bool:
        if self._report is None:
            return False
        try:
            write_report(self._report, self._history, verdict, status)
        except OSError as error:
            say(f"cannot write the report {self._report}: {error.strerror}")
            return False
        return True


def _write(fd: int, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(fd, f"cpulaunch: {text}\n".encode(errors="backslashreplace"))
