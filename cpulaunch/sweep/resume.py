"""Matches a sweep's runs with those in its record, and decides which earlier results still count."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace

from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.formatting import counted
from cpulaunch.launch.job import Job
from cpulaunch.model import Target
from cpulaunch.schedulers.base import RESTART_COUNT
from cpulaunch.schedulers.registry import named
from cpulaunch.sweep import outputs
from cpulaunch.sweep.record import OK, Record
from cpulaunch.sweep.spec import Sweep
from cpulaunch.sweep.versions import Code

KEEP, RERUN, GO_ON = "keep", "rerun", "go on"


def in_job(job: Job, on_change: str | None) -> str | None:
    """Nobody is there to ask in a batch job. A requeued one has had its --rerun."""
    batch = job.situation.batch
    if batch is None or os.isatty(0):
        return on_change
    restarts = named(batch.scheduler)(batch.job_id, job.environ).restarts()
    is_requeued = restarts or job.environ.get(RESTART_COUNT, "0") != "0"
    return GO_ON if on_change is None or (on_change == RERUN and is_requeued) else on_change


def resumed(
    sweep: Sweep, record: Record, target: Target, environ: Mapping[str, str], on_change: str | None, write: bool
) -> Sweep:
    """With the runs' numbers, and what is left to do. `on_change` is for the results of other code."""
    try:
        known, code = _numbered(sweep, record, target, write=False), Code(target, environ)
        changes = outdated(known, record, code)
        unknown = [run for run in known.runs if record.status(run) == OK and not record.runs[run].get("code")]
        again: Collection[int] = ()
        if on_change == RERUN:
            again = {run for run in (*changes, *unknown) if record.runs[run].get("launch") != sweep.launch}
        else:
            _note_edits_since(record, unknown, target)
            versions = {run: code.version(known.inputs(run)).id for run in changes if record.status(run) == OK}
            doubted = {run: new for run, new in versions.items() if record.runs[run].get("kept_for") != new}
            if doubted and on_change != KEEP:
                cause = f"{changes[next(iter(doubted))]} since {counted(len(doubted), 'result')} in {sweep.folder}"
                if on_change is None:
                    raise UserError(f"{cause}; add --keep-results to keep what is done, or --rerun to run it again")
                say(f"{cause}; the job goes on, and code_version in the results tells old from new")
            elif doubted and write:
                record.update_all([{"run": run, "kept_for": new} for run, new in doubted.items()])
        sweep = _numbered(sweep, record, target, write, again).with_work_left(record)
    except OSError as error:
        raise UserError(f"--dir: cannot use {shown(sweep.folder, 200)}: {error.strerror}; choose another") from None
    outputs.check(sweep, record)
    return sweep


def outdated(sweep: Sweep, record: Record, code: Code) -> dict[int, str]:
    """The runs that other code has made, each with what differs."""
    changes, here = {}, set(record.place())
    differences: dict[tuple[str, str], list[str]] = {}
    for run in sweep.runs:
        entry = record.runs.get(run, {})
        if not (old := entry.get("code")):
            continue
        new = code.version(sweep.inputs(run))
        if (old, new.id) not in differences:
            digests = set(new.files.values())
            files = record.versions.get(old, {"the code": ""} if old != new.id else {})
            differences[old, new.id] = [path for path, digest in files.items() if str(digest) not in digests]
        if paths := differences[old, new.id]:
            changes[run] = f"{shown(paths[0], 200)}{f' (and {len(paths) - 1} more)' * (len(paths) > 1)} has changed"
        elif (place := entry.get("place")) and here.isdisjoint(map(str, place)):
            changes[run] = f"the working directory has changed from {shown(str(place[0]), 200)}"
    return changes


def _note_edits_since(record: Record, runs: Collection[int], target: Target) -> None:
    """For runs whose record has no version. A date proves nothing, as a copy changes it too."""
    modified = os.path.getmtime(target.name) if os.path.isfile(target.name) else 0
    if count := sum((record.runs[run].get("started") or 0) < modified for run in runs):
        fix = "add --rerun if it has changed"
        say(f"{shown(target.name, 200)} is newer than {counted(count, 'result')} with no recorded version; {fix}")


def _numbered(sweep: Sweep, record: Record, target: Target, write: bool, again: Collection[int] = ()) -> Sweep:
    """A run is known by its command line and variables, so a changed grid or argument never takes another's result."""
    script, rows = os.path.normpath(target.name), list(sweep.runs.values())
    commands = (json.dumps([script, *sweep.template.filled(values)]) for values in rows)
    keys = [(hashlib.sha256(command.encode()).hexdigest()[:20], values) for command, values in zip(commands, rows)]
    return replace(sweep, runs=dict(zip(record.numbers(keys, write, again), rows)))
