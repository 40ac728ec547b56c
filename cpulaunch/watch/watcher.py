"""The watcher's loop: sample, show, sleep; and at the end, the verdict and the report."""

from __future__ import annotations

import contextlib
import os
import random
import select
import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.process import tree
from cpulaunch.process.signals import take_default_action
from cpulaunch.settings import Settings
from cpulaunch.watch import procfs, summary, terminal
from cpulaunch.watch.diagnose import Verdict, judge
from cpulaunch.watch.frames import Frame
from cpulaunch.watch.job import History, WatchedJob, launched_job, running_job
from cpulaunch.watch.report import checked_report_path, write_report
from cpulaunch.watch.sampler import Sampler

# Compute threads wait for each other, so CPU time taken from one is taken from all. However many
# threads there are to read, the watcher sleeps at least this many times as long as it works,
# unless it is asked to sample more often than once a second.
_REST_PER_WORK = 100
_JUDGE_EVERY = 3.0
_FIRST_LOG_LINE = 15.0
# So that a job which the scheduler kills outright still leaves a report.
_SAVE_EVERY = 300.0
_TERMINAL_SIGNALS = frozenset({signal.SIGCONT, signal.SIGWINCH, signal.SIGTSTP})


class _LiveView:
    def __init__(self, fd: int) -> None:
        self._footer = terminal.Footer(fd)
        self._verdict = Verdict(False, Frame(), (), ())
        self._judged_at = 0.0

    def show(self, history: History) -> None:
        from cpulaunch.watch import panel

        if history.seconds >= self._judged_at + _JUDGE_EVERY:
            self._judged_at = history.seconds
            self._verdict = judge(history, list(history.recent))
        with contextlib.suppress(OSError):  # the terminal has hung up
            room = self._footer.room()
            if room:
                self._footer.draw(panel.ansi_lines(panel.compose(history, self._verdict, *room), room[0]))
            else:
                self._footer.release()

    def hide(self) -> None:
        with contextlib.suppress(OSError):
            self._footer.release()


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


class Watcher:
    def __init__(self, job: WatchedJob, sampler: Sampler, settings: Settings, report: Path | None, fd: int | None):
        """`fd` gets the live view or the lines, and the verdict; with None only the report is made."""
        self._history = History(job)
        self._sampler = sampler
        self._report = report
        self._interval = settings.watch_interval
        self._fd = fd
        self._display: _LiveView | _LogLines | None = None
        if fd is not None:
            self._display = _LiveView(fd) if terminal.is_screen(fd) else _LogLines(fd, settings.watch_log_every)

    def run(self, is_over: Callable[[], bool], stop_signals: Collection[int] = ()) -> None:
        """Until `is_over()`, asked after each sleep and each SIGCONT, or until a signal of `stop_signals`."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_TERMINAL_SIGNALS, *stop_signals})
        rest_per_work = _REST_PER_WORK * min(self._interval, 1)
        work = 0.0
        saved_at = 0.0
        started = time.thread_time()
        try:
            while self._poll_for(max(self._interval, work * rest_per_work), is_over, stop_signals):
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

    def _poll_for(self, seconds: float, is_over: Callable[[], bool], stop_signals: Collection[int]) -> bool:
        """At random moments, so as not to fall in step with the job. Returns whether to go on watching."""
        start = time.monotonic()
        for moment in sorted(random.random() * seconds for _ in range(self._sampler.polls_wanted)):
            if not self._sleep_until(start + moment, is_over, stop_signals):
                return False
            self._sampler.poll()
        return self._sleep_until(start + seconds, is_over, stop_signals)

    def _sleep_until(self, deadline: float, is_over: Callable[[], bool], stop_signals: Collection[int]) -> bool:
        while not is_over():
            left = deadline - time.monotonic()
            if left <= 0:
                return True
            woken = signal.sigtimedwait({*_TERMINAL_SIGNALS, *stop_signals}, left)
            number = woken.si_signo if woken else None
            if number in stop_signals:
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


def watch_process(pid: int, seconds: float | None, settings: Settings) -> None:
    """`cpulaunch watch PID`, through /proc alone: until the process ends, `seconds` have passed, or Ctrl-C."""
    if not procfs.available():
        raise UserError("watch needs Linux's /proc; run it on the Linux machine that runs the job")
    process = None
    with contextlib.suppress(psutil.Error, OverflowError):
        process = psutil.Process(procfs.process_of(pid))
    if process is None or tree.parent(pid) is None:
        raise UserError(f"no process {pid} runs on {os.uname().nodename}; find it with `pgrep -af python` on its node")
    report = checked_report_path(settings.report) if settings.report else None
    job = running_job(process.pid)
    watcher = Watcher(job, Sampler(process.pid, job), settings, report, fd=1)
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    watcher.run(
        is_over=lambda: time.monotonic() >= deadline or tree.parent(process.pid) is None or not process.is_running(),
        stop_signals=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    )
    watcher.conclude(None)


def watch_launch(job: Job, pid: int, counter_folder: Path | None, report: Path | None, status_fd: int) -> None:
    """--watch and --report, in a process of their own: watches `pid` and its descendants, then gives the verdict.

    To end it, write the job's exit status to `status_fd`, negative for a signal, and send SIGCONT.
    """
    _keep_out_of_the_way(job)
    watched, fd = launched_job(job), 2 if job.settings.watch else None
    watcher = Watcher(watched, Sampler(pid, watched, counter_folder), job.settings, report, fd)
    watcher.run(is_over=lambda: bool(select.select([status_fd], [], [], 0)[0]))
    status = os.read(status_fd, 16)
    watcher.conclude(int(status) if status else -signal.SIGKILL)


def _keep_out_of_the_way(job: Job) -> None:
    """Let go of the job's stdin and stdout, and keep off its compute CPUs where there are others."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    tree.rename("cpulaunch-watch")
    shares = [rank.share for rank in job.plan.ranks]
    spare = {cpu for share in shares for cpu in share.cpus} - {cpu for s in shares for cpu in s.compute_cpus}
    if spare:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, spare)
