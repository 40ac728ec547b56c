"""The step of a launch that takes it beyond one node. Each path imports only its own parts."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from cpulaunch.cluster.layout import Site, idle_notes, meeting_from, sites_of
from cpulaunch.cluster.messages import Verdict
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.model import Host, OuterRank, Plan
from cpulaunch.schedulers.hosts import own_name


def stage(job: Job, proceed: Callable[[Job], int]) -> int:
    outer, sites = job.situation.outer, sites_of(job)
    if os.name != "posix":
        if outer:
            return proceed(job)
        raise UserError("several nodes need Linux or macOS; start cpulaunch under torchrun here")
    if outer and not _launches_a_node(job, outer):
        from cpulaunch.cluster.outer import master_variables

        if job.settings.ddp and outer.rank == 0 and not job.settings.quiet:
            say(f"{outer.launcher} has already started {outer.world_size} ranks, so --ddp starts no more")
        return proceed(job.with_env(master_variables(job, outer)))
    if outer:
        return _run_node(_as_node_launcher(job, outer))
    for note in () if job.settings.quiet else idle_notes(job, sites):
        say(note.text)
    if sites:
        from cpulaunch.cluster.head import Head

        return _conclude(Head(job, sites).run())
    if job.settings.spans_nodes and not _is_one_node_batch_job(job):
        return _run_node(job)
    return proceed(job)


def describe(job: Job) -> Plan:
    from cpulaunch.cluster.overview import plan_for_sites

    sites, settings, batch = sites_of(job), job.settings, job.situation.batch
    plan = job.plan
    if sites:
        source = f"from {batch.scheduler} job {batch.job_id}" if batch and not settings.hostfile else "over ssh"
        plan = plan_for_sites(job, sites, source)
    elif settings.spans_nodes and not job.situation.outer and not _is_one_node_batch_job(job):
        meeting = meeting_from(settings, own_name(job.environ))
        names = (meeting.name if rank == meeting.node_rank else f"node{rank}" for rank in range(meeting.max_nodes))
        alike = [Site(Host(name, None), settings.ddp or 1) for name in names]
        plan = plan_for_sites(job, alike, f"each started by you, meeting at {meeting.host}:{meeting.port}")
    return replace(plan, notes=(*plan.notes, *idle_notes(job, sites)))


def _is_one_node_batch_job(job: Job) -> bool:
    """`--nnodes 1:4` in a one-node batch job, with nothing to tell other nodes where to join."""
    settings = job.settings
    return bool(job.situation.batch) and settings.node_rank is None and not settings.rdzv_endpoint


def _launches_a_node(job: Job, outer: OuterRank) -> bool:
    """`srun --ntasks-per-node=1 cpulaunch --ddp`, or torchrun's habit of one launcher per node under srun."""
    if outer.launcher == "torchrun":
        return False
    nodes = int({**job.environ, **outer.env}.get("GROUP_WORLD_SIZE", outer.world_size))
    one_per_node = outer.local_world_size == 1 and nodes == outer.world_size
    told_to_meet = job.settings.spans_nodes and (job.settings.rdzv_endpoint or job.settings.node_rank is not None)
    return bool(told_to_meet or (job.settings.ddp and one_per_node))


def _as_node_launcher(job: Job, outer: OuterRank) -> Job:
    from cpulaunch.cluster.outer import master_variables
    from cpulaunch.schedulers.allocation import node_grant

    settings, batch = job.settings, job.situation.batch
    settings = replace(settings, nnodes=settings.nnodes or (outer.world_size, outer.world_size))
    if not settings.rdzv_endpoint:
        master = master_variables(job, outer)
        if "MASTER_ADDR" not in master:
            raise UserError("the nodes cannot find each other; give --master-addr")
        settings = replace(settings, master_addr=master["MASTER_ADDR"], master_port=int(master["MASTER_PORT"]))
    if settings.node_rank is None and (not settings.rdzv_endpoint or settings.rdzv_backend == "static"):
        settings = replace(settings, node_rank=outer.rank)
    if outer.default_binding:
        os.sched_setaffinity(0, job.situation.grant.cpuset)
    host = Host(own_name(job.environ), outer.cpus or (batch.cpus if batch else None))
    return _replanned(replace(job, settings=settings, environ={**job.environ, **node_grant(batch, host, job.environ)}))


def _replanned(job: Job) -> Job:
    """Without --ddp a node runs one rank, as under torchrun."""
    settings = replace(job.settings, ddp=job.settings.ddp or 1, python=job.python)
    return prepare(settings, job.target, job.environ).with_env(job.extra_env)


def _run_node(job: Job) -> int:
    from cpulaunch.cluster.link import Inbox
    from cpulaunch.cluster.node import Node

    meeting = meeting_from(job.settings, own_name(job.environ))
    inbox = Inbox()
    inbox.catch_signals()
    return _conclude(Node(job if job.settings.ddp else _replanned(job), meeting, inbox).run())


def _conclude(verdict: Verdict) -> int:
    if verdict.text:
        say(verdict.text)
    return verdict.status
