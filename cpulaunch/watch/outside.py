"""`cpulaunch watch PID`: a job that is already running, seen through /proc alone."""

from __future__ import annotations

import os
import signal
import time

from cpulaunch.errors import UserError
from cpulaunch.watch import procfs
from cpulaunch.watch.destination import checked_report_path
from cpulaunch.watch.scenes import found_scene


def watch_process(pid: int, seconds: float | None, report: str | None, interval: float, log_every: float) -> None:
    """Until the process ends, `seconds` have passed, or Ctrl-C."""
    if not procfs.available():
        raise UserError("watch needs Linux's /proc; run it on the Linux machine that runs the job")
    from cpulaunch.watch.session import Session

    birth = procfs.birth(pid)
    if birth is None:
        raise UserError(f"no process {pid} runs on {os.uname().nodename}; find it with `pgrep -af python` on its node")
    path = checked_report_path(report) if report else None
    process = procfs.process_of(pid)
    session = Session(
        process,
        found_scene(process),
        counters=None,
        report=path,
        interval=interval,
        log_every=log_every,
        fd=1,
    )
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    session.run(
        is_over=lambda: time.monotonic() >= deadline or procfs.birth(pid) != birth,
        enders=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    )
    session.conclude(None)
