"""The plan of a whole job, as far as one node can know it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cpulaunch.cluster.layout import Site
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.launch.target import command_for
from cpulaunch.model import Note, Plan, RankPlan
from cpulaunch.planner.build import make_plan

MAX_LISTED_RANKS = 250_000


def plan_for_sites(job: Job, sites: Sequence[Site], started_by: str) -> Plan:
    """Takes every node to be built like this one. At launch each plans for its own hardware."""
    kinds = {(site.host.cpus, site.ddp): site for site in sites}
    plans = {kind: _plan_for(job, site) for kind, site in kinds.items()}
    per_node = [plans[site.host.cpus, site.ddp] for site in sites]
    world_size = sum(len(plan.ranks) for plan in per_node)
    if world_size > MAX_LISTED_RANKS:
        raise UserError(f"a plan lists up to {MAX_LISTED_RANKS:,} ranks, and this job has {world_size:,}")
    master = job.settings.master_addr or sites[0].host.name
    ranks: list[RankPlan] = []
    for node_rank, (site, plan) in enumerate(zip(sites, per_node)):
        for rank in plan.ranks:
            place = _world_variables(len(ranks), world_size, node_rank, len(sites))
            env = {**rank.env, **place, "MASTER_ADDR": master}
            ranks.append(replace(rank, rank=len(ranks), env=env, host=site.host.name))
    assumed = Note(
        "nodes-assumed-alike", "other nodes are shown as built like this one; each plans for itself at launch"
    )
    first = per_node[0]
    reasons = {**first.reasons, "nodes": f"{len(sites)}, {started_by}; the master is {master}"}
    return replace(first, ranks=tuple(ranks), world_size=world_size, reasons=reasons, notes=(*first.notes, assumed))


def _plan_for(job: Job, site: Site) -> Plan:
    batch = job.situation.batch
    keeps_to_slots = batch and site.host.cpus and not job.settings.whole_node
    if batch and keeps_to_slots and site.host.cpus != batch.hosts[0].cpus:
        batch = replace(batch, cpus=site.host.cpus)
    situation, settings = job.situation._replace(batch=batch), replace(job.settings, ddp=site.ddp)
    return make_plan(situation, settings, command_for(job.target, job.python))


def _world_variables(rank: int, world_size: int, node_rank: int, nodes: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "GROUP_RANK": str(node_rank),
        "GROUP_WORLD_SIZE": str(nodes),
    }
