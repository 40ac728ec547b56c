"""--watch and --report: the job and its watcher run side by side, as children of a stand-in.

The watcher only reads. It can fail, hang or be killed without the job's noticing.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cpulaunch.console import say
from cpulaunch.launch.job import Job
from cpulaunch.watch import procfs, terminal
from cpulaunch.watch.report import report_path_of

# For the verdict and the report, after the job has ended.
_FAREWELL_SECONDS = 20.0


def stage(job: Job, proceed: Callable[[Job], int]) -> int:
    if not procfs.available():
        say("--watch and --report need Linux's /proc; running without them")
        return proceed(job)
    from cpulaunch.watch.standin import StandIn, end_as

    report = report_path_of(job)
    folder = _make_counter_folder()
    watched = job.with_hook("telemetry", {"folder": str(folder)}) if folder else job
    stand_in = StandIn(lambda: proceed(watched))
    watcher = _Watcher(job, stand_in.job, folder, report)
    status = stand_in.wait(watcher.check)
    watcher.finish(status)
    return end_as(status)


def _make_counter_folder() -> Path | None:
    for parent in ("/dev/shm", None):
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="cpulaunch-watch-", dir=parent))
    say("no temp dir can be written, so steps will not be timed; set TMPDIR")
    return None


class _Watcher:
    """The stand-in's handle on the watching process."""

    def __init__(self, job: Job, job_pid: int, folder: Path | None, report: Path | None) -> None:
        self._folder = folder
        self._draws = job.settings.watch and terminal.is_screen(2)
        self._pid = 0
        parent = os.getpid()
        try:
            news, self._news = os.pipe()
            self._pid = os.fork()
        except OSError as error:
            say(f"cannot start the watcher ({error.strerror}); the job goes on")
            return
        if self._pid == 0:
            status = 1
            try:
                os.close(self._news)
                from cpulaunch.watch.standin import signal_at_death_of
                from cpulaunch.watch.watcher import watch_launch

                signal_at_death_of(parent, signal.SIGCONT)
                watch_launch(job, job_pid, folder, report, news)
                status = 0
            except BaseException as error:
                say(f"the watcher failed: {error!r}")
            finally:
                self._remove_folder()
                os._exit(status)
        os.close(news)

    def check(self) -> None:
        status = self._reap()
        if status:
            self._clean_up()
            say("the watcher has ended; the job goes on")

    def finish(self, job_status: int) -> None:
        if self._pid:
            with contextlib.suppress(OSError):
                os.write(self._news, str(os.waitstatus_to_exitcode(job_status)).encode())
            os.kill(self._pid, signal.SIGCONT)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        status = self._reap()
        while self._pid:
            if time.monotonic() > deadline:
                os.kill(self._pid, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.5)
            status = self._reap()
        if status:
            self._clean_up()
            say("the watcher ended without a verdict")
        self._remove_folder()

    def _reap(self) -> int | None:
        ended, status = os.waitpid(self._pid, os.WNOHANG) if self._pid else (0, 0)
        if not ended:
            return None
        self._pid = 0
        return status

    def _clean_up(self) -> None:
        """What a killed watcher could not do. Without the folder, new workers keep no counter files."""
        self._remove_folder()
        if self._draws and terminal.in_foreground(2):
            with contextlib.suppress(OSError):
                os.write(2, terminal.RELEASE.encode())

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
