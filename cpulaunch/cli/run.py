"""`cpulaunch train.py`: plan, say so, and pass the job through its stages."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cpulaunch import cpulist
from cpulaunch.cli.invocation import Invocation
from cpulaunch.console import say
from cpulaunch.formatting import counted
from cpulaunch.launch.job import Job
from cpulaunch.launch.start import start

Proceed = Callable[[Job], int]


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
    parts += [note.text for note in plan.notes if note.code == "accelerations"]
    return ", ".join(parts + ([f"profile {job.profile}"] if job.profile else []))


def run(invocation: Invocation) -> int:
    job = invocation.job(invocation.required_target())
    settings = job.settings
    if not settings.quiet and (job.plan.mode != "outer" or job.plan.ranks[0].local_rank == 0):
        # On many nodes each plans for itself, and the cluster stage sums up.
        if not (settings.spans_nodes or (job.plan.mode == "ddp" and needs_cluster(job))):
            say(summary(job))
        for note in job.plan.notes:
            if note.warning:
                say(note.text)
    # Innermost first. Each is imported only when needed, to keep a plain launch quick.
    proceed: Proceed = start
    if needs_cluster(job):
        from cpulaunch.cluster.stage import stage as across_nodes

        proceed = partial(across_nodes, proceed=proceed)
    if settings.watch or settings.report:
        from cpulaunch.watch.stage import stage as watched

        proceed = partial(watched, proceed=proceed)
    if settings.requeue is not None:
        from cpulaunch.batch.requeue import stage as requeued

        proceed = partial(requeued, proceed=proceed)
    return proceed(job)
