"""`cpulaunch env`."""

from __future__ import annotations

import os
import shlex

import typer

from cpulaunch import cpulist
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job


def env(ctx: typer.Context) -> None:
    """Print one process's variables, for `eval "$(cpulaunch env)"` in a batch script."""
    job: Job = ctx.obj.job(ctx.obj.target)
    if len(job.plan.ranks) > 1:
        raise UserError("each rank needs its own variables; launch them with cpulaunch, or see `plan --shell`")
    rank = job.plan.ranks[0]
    # Against the real environment, so that a second eval also undoes what the first one set.
    wanted = job.environment(rank)
    for name in sorted(os.environ.keys() - wanted.keys()):
        print(f"unset {name}")
    for name, value in wanted.items():
        if name in rank.env or os.environ.get(name) != value:
            print(f"export {name}={shlex.quote(value)}")
    if not job.settings.quiet:
        for note in job.plan.notes:
            if note.warning:
                say(note.text)
        if set(rank.share.cpus) != job.situation.grant.cpus:
            say(f"variables cannot narrow the mask; run under `taskset -c {cpulist.render(rank.share.cpus)}`")
