"""The report: where it goes, and its data. The HTML page is drawn from the same data, and carries it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from cpulaunch import cpulist
from cpulaunch.errors import UserError, shown
from cpulaunch.files import write_atomically
from cpulaunch.launch.job import Job
from cpulaunch.watch import summary
from cpulaunch.watch.diagnose import Verdict
from cpulaunch.watch.frames import Frame, RankView, Tally, ratio
from cpulaunch.watch.job import History, WatchedJob

FORMAT = "cpulaunch-watch"  # near the top of both kinds of report
SCHEMA = 1
Json = dict[str, Any]


def write_report(path: Path, history: History, verdict: Verdict, status: int | None) -> None:
    report = as_json(history, verdict, status)
    if path.suffix.lower() == ".json":
        write_atomically(path, json.dumps(report, indent=1) + "\n")
    else:
        from cpulaunch.watch.page import page

        write_atomically(path, page(report))


def as_json(history: History, verdict: Verdict, status: int | None) -> Json:
    job = history.job
    views = history.working_views.values()
    ours = job.all_cpus(views)
    cores = [core for core in job.machine.cores if not ours.isdisjoint(core.cpus)]
    cpus = [{"cpu": cpu, "socket": core.socket} for core in cores for cpu in core.cpus]
    return {
        "format": FORMAT,
        "schema": SCHEMA,
        "command": job.command,
        "host": os.uname().nodename,
        "seconds": round(history.seconds, 3),
        "exit_status": status,
        "steps": history.steps,
        "judged": verdict.judged,
        "headline": summary.headline(history, verdict),
        "summary": summary.figures(history, verdict.steady) if verdict.steady.seconds else [],
        "findings": [finding._asdict() for finding in verdict.findings],
        "notes": list(verdict.notes),
        "cpu_quota": job.cpu_quota,
        "cpus": cpus,
        "ranks": [_rank(job, view) for view in views],
        "steady": _frame(verdict.steady, cpus),
        "timeline": [_frame(frame, cpus) for frame in history.timeline.frames],
    }


def _rank(job: WatchedJob, view: RankView) -> Json:
    share, loop = job.share(view), view.loop
    return {
        "rank": view.rank,
        "pid": view.pid,
        "plan": share._asdict() if share else None,
        "torch_threads": loop.threads if loop else None,
        "fast_families": list(loop.fast_families) if loop else [],
        "threads": [
            {"name": t.name, "cpu": t.cpu, "mask": cpulist.render(t.mask), "demand": round(t.demand, 3)}
            for t in view.threads
        ],
        "workers": [
            {"pid": w.pid, "state": w.state, "cpu": w.cpu, "mask": cpulist.render(w.mask)} for w in view.workers
        ],
        "rss_bytes": view.rss_bytes,
        "remote_bytes": job.remote_bytes(view),
        "shard_seconds": [round(seconds, 6) for seconds in loop.shard_seconds] if loop else [],
        "last_steps": [[round(seconds, 6), round(wait, 6)] for seconds, wait in loop.recent] if loop else [],
    }


def _frame(frame: Frame, cpus: list[dict[str, int]]) -> Json:
    return {
        "start": round(frame.start, 3),
        "seconds": round(frame.seconds, 3),
        "cpu_load": [round(frame.load(entry["cpu"]), 2) for entry in cpus],
        "throttled": round(frame.throttled_share, 3),
        "ranks": [_use(rank, use, frame.seconds) for rank, use in frame.ranks.items()],
    }


def _use(rank: int, use: Tally, seconds: float) -> Json:
    figures = {
        "compute_seconds": ratio(use.step_seconds - use.wait_seconds, use.steps),
        "wait_seconds": ratio(use.wait_seconds, use.steps),
        "trainer_cpus": ratio(use.trainer_run + use.other_run, seconds),
        "worker_cpus": ratio(use.worker_run, seconds),
        "queued_threads": ratio(use.queued, seconds),
        "page_faults_per_s": ratio(use.minor_faults, seconds),
        "disk_bytes_per_s": ratio(use.disk_read_bytes, seconds),
    }
    return {
        "rank": rank,
        "steps": int(use.steps),
        **{name: round(value, 6) for name, value in figures.items()},
    }


def report_path_of(job: Job) -> Path | None:
    return checked_report_path(job.settings.report, _report_tag(job)) if job.settings.report else None


def _report_tag(job: Job) -> str:
    """Launchers on other nodes, or of other ranks, get the same flags and often the same folder."""
    if job.situation.outer and job.situation.outer.rank:
        return f".rank{job.situation.outer.rank}"
    if job.settings.node_rank:
        return f".node{job.settings.node_rank}"
    return f".{os.uname().nodename}" if job.settings.rdzv_endpoint else ""


def checked_report_path(name: str, tag: str = "") -> Path:
    """Checked before the job starts, since a mistake found at its end loses the report."""
    path = Path(os.path.expanduser(name))
    path = Path(os.path.realpath(path.with_name(path.stem + tag + path.suffix)))
    try:
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
            raise UserError(f"--report: cannot write in {shown(str(path.parent), 200)}; create it, or name another")
        if path.exists() and not (path.is_file() and _is_report_or_empty(path)):
            raise UserError(f"--report: {shown(name, 200)} exists and is not a report; choose another name")
    except OSError as error:
        raise UserError(f"--report: {shown(name, 200)}: {error.strerror}; choose another name") from None
    return path


def _is_report_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(400)
    return not head or FORMAT.encode() in head
