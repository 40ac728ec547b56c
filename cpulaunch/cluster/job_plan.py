"""The plan of a whole job, as far as one node can know it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cpulaunch.cluster.layout import NodeSpec, idle_notes, is_one_node_batch_job, nodes_of, rendezvous_from
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.launch.target import command_for
from cpulaunch.model import Host, Note, Plan, RankPlan
from cpulaunch.planner.build import make_plan
from cpulaunch.schedulers.hosts import own_name

MAX_LISTED_RANKS = 250_000


def describe(job: Job) -> Plan:
    nodes, settings, batch = nodes_of(job), job.settings, job.situation.batch
    plan = job.plan
    if nodes:
        source = f"from {batch.scheduler} job {batch.job_id}" if batch and not settings.hostfile else "over ssh"
        plan = _plan_for_nodes(job, nodes, source)
    elif settings.spans_nodes and not job.situation.outer and not is_one_node_batch_job(job):
        rendezvous = rendezvous_from(settings, own_name(job.environ))
        names = (
            rendezvous.name if rank == rendezvous.node_rank else f"node{rank}" for rank in range(rendezvous.max_nodes)
        )
        alike = [NodeSpec(Host(name, None), settings.ddp or 1) for name in names]
        plan = _plan_for_nodes(
            job, alike, f"each started by you, with the rendezvous at {rendezvous.host}:{rendezvous.port}"
        )
    return replace(plan, notes=(*plan.notes, *idle_notes(job, nodes)))


def _plan_for_nodes(job: Job, nodes: Sequence[NodeSpec], started_by: str) -> Plan:
    """Takes every node to be built like this one. At launch each plans for its own hardware."""
    kinds = {(node.host.cpus, node.ddp): node for node in nodes}
    plans = {kind: _plan_for(job, node) for kind, node in kinds.items()}
    per_node = [plans[node.host.cpus, node.ddp] for node in nodes]
    world_size = sum(len(plan.ranks) for plan in per_node)
    if world_size > MAX_LISTED_RANKS:
        raise UserError(f"a plan lists up to {MAX_LISTED_RANKS:,} ranks, and this job has {world_size:,}")
    master = job.settings.master_addr or nodes[0].host.name
    ranks: list[RankPlan] = []
    for node_rank, (node, plan) in enumerate(zip(nodes, per_node)):
        for rank in plan.ranks:
            place = _rank_variables(len(ranks), world_size, node_rank, len(nodes))
            env = {**rank.env, **place, "MASTER_ADDR": master}
            ranks.append(replace(rank, rank=len(ranks), env=env, host=node.host.name))
    assumed = Note(
        "nodes-assumed-alike", "other nodes are shown as built like this one; each plans for itself at launch"
    )
    first = per_node[0]
    reasons = {**first.reasons, "nodes": f"{len(nodes)}, {started_by}; the master is {master}"}
    return replace(first, ranks=tuple(ranks), world_size=world_size, reasons=reasons, notes=(*first.notes, assumed))


def _plan_for(job: Job, node: NodeSpec) -> Plan:
    batch = job.situation.batch
    keeps_to_slots = batch and node.host.cpus and not job.settings.whole_node
    if batch and keeps_to_slots and node.host.cpus != batch.hosts[0].cpus:
        batch = replace(batch, cpus=node.host.cpus)
    situation, settings = job.situation._replace(batch=batch), replace(job.settings, ddp=node.ddp)
    return make_plan(situation, settings, command_for(job.target, job.python))


def _rank_variables(rank: int, world_size: int, node_rank: int, nodes: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "GROUP_RANK": str(node_rank),
        "GROUP_WORLD_SIZE": str(nodes),
    }
