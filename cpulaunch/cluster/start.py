"""Chooses how a launch goes beyond one node. Each path imports only its own parts."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from cpulaunch.cluster.layout import NodeSpec, idle_notes, is_one_node_batch_job, nodes_of, rendezvous_from
from cpulaunch.cluster.messages import JobEnded
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.model import Host, OuterRank
from cpulaunch.schedulers.hosts import own_name

if TYPE_CHECKING:
    from cpulaunch.launch.supervisor import Supervisor


def choose_runner(job: Job) -> tuple[Job, Callable[[Job, Supervisor], int] | None]:
    """The job as this node runs it, and what runs it in the supervisor. None where it is a launch on one node."""
    outer, nodes = job.situation.outer, nodes_of(job)
    if os.name != "posix":
        if outer:
            return job, None
        raise UserError("several nodes need Linux or macOS; start cpulaunch under torchrun here")
    if outer and not _launches_a_node(job, outer):
        from cpulaunch.cluster.outer import claim_master_port, master_variables

        claim_master_port(job, outer)
        if job.settings.ddp and outer.rank == 0 and not job.settings.quiet:
            say(f"{outer.launcher} has already started {outer.world_size} ranks, so --ddp starts no more")
        return job.with_env(master_variables(job, outer)), None
    if outer:
        return _as_node_launcher(job, outer), _run_node
    for note in () if job.settings.quiet else idle_notes(job, nodes):
        say(note.text)
    if nodes:
        return job, partial(_run_head, nodes)
    if job.settings.spans_nodes and not is_one_node_batch_job(job):
        return job if job.settings.ddp else job.replanned(ddp=1), _run_node  # one rank a node, as under torchrun
    return job, None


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
    # The mask may have widened, and the task is no rank now: so this is probed anew.
    settings = replace(settings, ddp=settings.ddp or 1, python=job.python)
    return prepare(settings, job.target, {**job.environ, **node_grant(batch, host, job.environ)}).with_env(
        job.extra_env
    )


def _run_head(nodes: list[NodeSpec], job: Job, supervisor: Supervisor) -> int:
    from cpulaunch.cluster.head import Head

    return _reported(Head(supervisor, job, nodes).run(), supervisor)


def _run_node(job: Job, supervisor: Supervisor) -> int:
    from cpulaunch.cluster.node import run_node

    return _reported(run_node(job, rendezvous_from(job.settings, own_name(job.environ)), supervisor), supervisor)


def _reported(result: JobEnded, supervisor: Supervisor) -> int:
    if result.text:
        supervisor.say(result.text)
    return result.status
