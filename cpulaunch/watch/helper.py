"""--watch and --report as a part of the supervisor.

The watcher is a helper process that only reads. It can fail, hang or be killed without the job's noticing.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import Child, Supervisor
from cpulaunch.process.child import Command
from cpulaunch.watch import procfs, terminal

_VERDICT_SECONDS = 20.0  # for the verdict and the report, after the job has ended


def watching(job: Job) -> Watching | None:
    if procfs.available():
        return Watching(job)
    say("--watch and --report need Linux's /proc; running without them")
    return None


class Watching:
    def __init__(self, job: Job) -> None:
        self._report: Path | None = None
        if job.settings.report:
            from cpulaunch.watch.report import report_path_of  # slow to import, and the script waits

            self._report = report_path_of(job)
        self._folder = _make_counter_folder()
        self._job_has_ended = False
        self.job = job.with_hook("telemetry", {"folder": str(self._folder)}) if self._folder else job

    def run(self, supervisor: Supervisor, inner: Callable[[], int]) -> int:
        read_status, write_status = os.pipe()
        watch = partial(self._watch, os.getpid(), read_status)
        command = Command("the watcher", watch, (None, None, 2), supervisor.foreground, blocks_signals=True)
        try:
            watcher = supervisor.start(command, partial(self._ended, supervisor))
        except UserError as error:
            supervisor.say(f"{error}; the job goes on")
            return inner()
        code = -signal.SIGKILL
        try:
            code = inner()
        except UserError as error:
            code = error.status
            raise
        finally:
            self._job_has_ended = True
            supervisor.flush()
            os.write(write_status, b"%d" % code)
            if watcher.code is None:
                os.kill(watcher.pid, signal.SIGCONT)
            if not supervisor.run_until(lambda: watcher.code is not None, _VERDICT_SECONDS):
                supervisor.kill(watcher)
                self._ended(supervisor, watcher)
        return code

    def clean_up(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, supervisor_pid: int, read_status: int) -> None:
        from cpulaunch.watch.watcher import watch_launch

        watch_launch(self.job, supervisor_pid, self._folder, self._report, read_status)

    def _ended(self, supervisor: Supervisor, watcher: Child) -> None:
        watcher.on_exit = None
        if watcher.code == 0:
            return
        self.clean_up()  # without the folder, new workers keep no counter files
        if self.job.settings.watch and terminal.is_screen(2):
            with contextlib.suppress(OSError):
                if os.tcgetpgrp(2) == supervisor.foreground:
                    os.write(2, terminal.RELEASE.encode())
        supervisor.say(
            "the watcher ended without a verdict" if self._job_has_ended else "the watcher has ended; the job goes on"
        )


def _make_counter_folder() -> Path | None:
    for parent in ("/dev/shm", None):
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="cpulaunch-watch-", dir=parent))
    say("no temp dir can be written, so steps will not be timed; set TMPDIR")
    return None
