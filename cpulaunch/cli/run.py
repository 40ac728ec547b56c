"""`cpulaunch train.py`: plan, say so, and start the job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from cpulaunch import cpulist
from cpulaunch.cli.invocation import Invocation
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job

if TYPE_CHECKING:
    from cpulaunch.launch.supervisor import Part


def needs_cluster(job: Job) -> bool:
    batch = job.situation.batch
    return bool(job.settings.spans_nodes or job.situation.outer or (batch and len(batch.hosts) > 1))


def summary(job: Job) -> str:
    plan = job.plan
    shares = [rank.share for rank in plan.ranks]
    counts = sorted({share.threads for share in shares})
    threads = counted(counts[0], "thread") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} threads"
    who = ""
    if plan.mode == "outer":
        who = f"rank {plan.ranks[0].rank} of {plan.world_size}, "
    elif plan.mode != "single":
        who = counted(len(shares), "rank" if plan.mode == "ddp" else "instance") + " x "
    cpus = cpulist.readable(cpu for share in shares for cpu in share.cpus)
    parts = [f"{who}{threads} on CPUs {cpus}", f"{plan.openmp} OpenMP", f"{plan.allocator} allocator"]
    if shards := plan.ranks[0].shards:
        parts.append(f"up to {len(shards)} shards of each batch")
    parts += [note.text for note in plan.notes if note.code == "accelerations"]
    return ", ".join(parts + ([f"profile {job.profile}"] if job.profile else []))


def run(invocation: Invocation) -> int:
    job = invocation.job(invocation.required_target())
    settings = job.settings
    if not settings.quiet and (job.plan.mode != "outer" or job.plan.ranks[0].local_rank == 0):
        # On many nodes each plans for itself, and the head sums up.
        if not (settings.spans_nodes or (job.plan.mode == "ddp" and needs_cluster(job))):
            say(summary(job))
        for note in job.plan.notes:
            if note.warning:
                say(note.text)
    # Each part is imported only when needed, to keep a plain launch quick.
    with contextlib.ExitStack() as stack:
        parts = []
        for make in _parts_asked_for(job):
            if part := make(job):
                stack.callback(part.clean_up)
                parts.append(part)
                job = part.job
        code = _start(job, parts)
    from cpulaunch.process.child import end_as

    return end_as(code)


def _parts_asked_for(job: Job) -> Iterator[Callable[[Job], Part | None]]:
    if job.settings.requeue is not None:
        from cpulaunch.batch.requeue import requeueing

        yield requeueing
    if job.settings.watch or job.settings.report:
        from cpulaunch.watch.helper import watching

        yield watching


def _start(job: Job, parts: Sequence[Part]) -> int:
    """One plain process is an exec, and never returns."""
    runner = None
    if needs_cluster(job):
        from cpulaunch.cluster.start import choose_runner

        job, runner = choose_runner(job)
    settings, ranks = job.settings, job.plan.ranks
    as_ranks = job.plan.mode == "ddp" or len(ranks) > 1 or settings.max_restarts or settings.log_dir
    if not (runner or as_ranks or parts):
        execute(ranks[0].argv, job.environment(ranks[0]), ranks[0], settings.quiet)
    if os.name == "nt":
        raise UserError("ranks, restarts and --log-dir need Linux or macOS; run one process, or use WSL")
    from cpulaunch.launch.ranks import run_on_one_node
    from cpulaunch.launch.scripts import run_one_process
    from cpulaunch.launch.supervisor import supervise

    return supervise(partial(runner or (run_on_one_node if as_ranks else run_one_process), job), parts)
