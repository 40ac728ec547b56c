"""The stage of a launch with --requeue."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace

from cpulaunch.batch.chain import Chain, Link
from cpulaunch.batch.keeper import Keeper, Policy
from cpulaunch.cluster.layout import sites_of
from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.formatting import clock, counted
from cpulaunch.launch.job import Job, prepare
from cpulaunch.schedulers.base import RESTART_COUNT, Scheduler, signal_numbers
from cpulaunch.schedulers.registry import named
from cpulaunch.schedulers.request import default_margin
from cpulaunch.settings import Settings
from cpulaunch.stopping import DONE_FILE


def stage(job: Job, proceed: Callable[[Job], int]) -> int:
    settings, batch, outer = job.settings, job.situation.batch, job.situation.outer
    if batch is None or not hasattr(os, "fork"):
        if not settings.quiet:
            say("--requeue does nothing outside a batch job; `cpulaunch batch` writes and submits one")
        return proceed(job)
    if settings.job_script and not os.path.isfile(settings.job_script):
        raise UserError(f"--job-script: no such file: {shown(settings.job_script, 200)}; check the path")

    scheduler = named(batch.scheduler)(batch.job_id, job.environ, settings.job_script)
    chain = Chain(scheduler, job.environ)
    if os.environ.get(DONE_FILE) == str(chain.done_file):
        return proceed(job)  # an outer cpulaunch keeps this job already
    job = _with_earlier_rank_count(job, chain.previous)
    policy, deadline = _schedule(settings, scheduler, outer.rank if outer else 0)
    if policy.rank == 0:
        _announce(scheduler, policy, deadline, chain.restarts)
    job = _guarded(job, scheduler, policy, chain)
    job = job.with_env({RESTART_COUNT: str(chain.restarts), DONE_FILE: str(chain.done_file)})
    link = Link(chain.restarts + 1, _script(job))
    with contextlib.ExitStack() as stack:
        if policy.rank == 0:
            stack.callback(chain.tidy)
        else:
            chain.presence(policy.rank).touch()
            stack.callback(chain.presence(policy.rank).unlink, missing_ok=True)
        return Keeper(scheduler, chain, link, policy, deadline).run(lambda: proceed(job))


def _script(job: Job) -> str:
    return job.target.name if job.target else ""


def _with_earlier_rank_count(job: Job, previous: Link) -> Job:
    """Another count would be another global batch size."""
    ranks = previous.ranks
    if not ranks or not job.settings.ddp or job.situation.outer or previous.script != _script(job):
        return job
    nodes = len(sites_of(job)) or 1
    per_node, left_over = divmod(ranks, nodes)
    began = f"the {counted(ranks, 'rank')} that this job began with"
    if left_over:
        say(f"{nodes} nodes cannot share {began} evenly; the global batch size may change")
        return job
    if per_node != len(job.plan.ranks):
        say(f"keeping {began}")
    elif nodes == 1:
        return job
    replanned = prepare(replace(job.settings, ddp=per_node), job.target, job.environ)
    return replace(replanned, profile=job.profile, extra_env=job.extra_env)


def _schedule(settings: Settings, scheduler: Scheduler, rank: int) -> tuple[Policy, float]:
    told = scheduler.time_left()
    now = time.monotonic()
    own = settings.walltime or math.inf
    left = min(own, math.inf if told is None else told)
    margin: float = settings.margin or default_margin(None if left == math.inf else left)
    if margin >= left:
        # A warning at once would use up every restart without a step of training.
        margin = max(left / 2, 1)
        say(f"--margin is longer than the {clock(max(left, 0))} that this job has left; using {clock(margin)}")
    (warning,) = signal_numbers("SIG" + settings.warn_signal)
    return Policy(settings.requeue or 0, margin, warning, now + own, rank, settings.quiet), now + left


def _announce(scheduler: Scheduler, policy: Policy, deadline: float, restarts: int) -> None:
    obstacle = scheduler.obstacle()
    if obstacle and restarts < policy.limit:
        say(f"this job cannot be requeued: {obstacle}")
    if deadline == math.inf:
        say(f"{scheduler.title} tells of no time limit, so no warning is timed; give it with --walltime")
    elif not policy.quiet:
        warn_in = clock(max(deadline - policy.margin - time.monotonic(), 0))
        say(f"restart {restarts} of at most {policy.limit}; the walltime warning comes in {warn_in}")


def _guarded(job: Job, scheduler: Scheduler, policy: Policy, chain: Chain) -> Job:
    stops = signal_numbers("SIGTERM", "SIGHUP", *scheduler.warnings, *scheduler.kill_notices) | {policy.warning}
    config = {
        "warning": policy.warning,
        "stop_signals": sorted(stops),
        "time_to_save": policy.time_to_save,
        "world_file": str(chain.world_file),
    }
    # A rank that has died of the warning must not cut another's save short.
    settings = replace(job.settings, grace=max(job.settings.grace, policy.margin))
    return replace(job, settings=settings).with_hook("walltime", config)
