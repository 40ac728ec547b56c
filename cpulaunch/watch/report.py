"""The report as data. The HTML page is drawn from the same data, and carries it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from cpulaunch import cpulist
from cpulaunch.files import write_atomically
from cpulaunch.watch import summary
from cpulaunch.watch.destination import FORMAT
from cpulaunch.watch.diagnose.verdict import Verdict
from cpulaunch.watch.frames import Frame, RankView, Tally, ratio
from cpulaunch.watch.history import History
from cpulaunch.watch.scene import Scene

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
    scene = history.scene
    views = history.working_views.values()
    ours = scene.job_cpus(views)
    cores = [core for core in scene.machine.cores if not ours.isdisjoint(core.cpus)]
    cpus = [{"cpu": cpu, "socket": core.socket} for core in cores for cpu in core.cpus]
    return {
        "format": FORMAT,
        "schema": SCHEMA,
        "command": scene.command,
        "host": os.uname().nodename,
        "seconds": round(history.seconds, 3),
        "exit_status": status,
        "steps": history.steps,
        "judged": verdict.judged,
        "headline": summary.headline(history, verdict),
        "summary": summary.figures(history, verdict.steady) if verdict.steady.seconds else [],
        "findings": [finding._asdict() for finding in verdict.findings],
        "notes": list(verdict.notes),
        "cpu_quota": scene.cpu_quota,
        "cpus": cpus,
        "ranks": [_rank(scene, view) for view in views],
        "steady": _frame(verdict.steady, cpus),
        "timeline": [_frame(frame, cpus) for frame in history.timeline.frames],
    }


def _rank(scene: Scene, view: RankView) -> Json:
    share, loop = scene.share(view), view.loop
    return {
        "rank": view.rank,
        "pid": view.pid,
        "plan": share._asdict() if share else None,
        "torch_threads": loop.threads if loop else None,
        "threads": [
            {"name": t.name, "cpu": t.cpu, "mask": cpulist.render(t.mask), "demand": round(t.demand, 3)}
            for t in view.threads
        ],
        "workers": [
            {"pid": w.pid, "state": w.state, "cpu": w.cpu, "mask": cpulist.render(w.mask)} for w in view.workers
        ],
        "rss_bytes": view.rss_bytes,
        "remote_bytes": scene.remote_bytes(view),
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
