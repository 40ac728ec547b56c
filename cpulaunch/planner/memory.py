"""Chooses the NUMA nodes that a rank's memory comes from."""

from __future__ import annotations

from cpulaunch import cpulist
from cpulaunch.model import MemoryPlan, Note, Share, Situation

_FAR = 255


def _near_nodes(situation: Situation, share: Share) -> tuple[int, ...]:
    """The rank's own nodes; for one without usable memory, the nearest that has some."""
    allowed = [node for node in situation.machine.nodes if node.id in situation.grant.memory_nodes]
    # A node without CPUs is a GPU's memory, or a slow tier.
    usable = {node.id for node in allowed if node.cpus} or {node.id for node in allowed}
    near: set[int] = set()
    for node in situation.machine.nodes:
        if usable and not node.cpus.isdisjoint(share.cpus):
            distances = {other: 0 if other == node.id else node.distances.get(other, _FAR) for other in usable}
            shortest = min(distances.values())
            near |= {other for other, distance in distances.items() if distance == shortest}
    return tuple(sorted(near or usable))


def plan_memory(situation: Situation, share: Share, wanted: str, notes: list[Note]) -> tuple[MemoryPlan, str]:
    nodes = _near_nodes(situation, share)
    inherited = situation.grant.memory_policy
    if situation.machine.system != "linux" or wanted == "none" or not nodes:
        return MemoryPlan("default", nodes), "left to the system"
    if wanted in ("bind", "strict"):
        note = Note("strict-memory", "memory is bound strictly: when its nodes are full, the kernel kills the job")
        if note not in notes:
            notes.append(note)
        return MemoryPlan("bind", nodes), "strictly on the rank's nodes, as asked"
    if wanted == "interleave":
        return MemoryPlan("interleave", nodes), "spread over the rank's nodes, as asked"
    if wanted == "auto":
        if inherited != "default":
            return MemoryPlan("default", nodes), f"the policy that the job was started with stays ({inherited})"
        if len(situation.machine.nodes) == 1:
            return MemoryPlan("default", nodes), "there is one NUMA node"
        if len(share.cpus) == len(situation.machine.cpus):
            # An explicit policy would switch off the kernel's NUMA balancing, which plain python has.
            return MemoryPlan("default", nodes), "each page goes to the node that first touches it"
    return MemoryPlan("preferred" if len(nodes) == 1 else "local", nodes), "local first; it may spill to other nodes"


def numactl_prefix(numactl: str, share: Share, memory: MemoryPlan) -> tuple[str, ...]:
    nodes = cpulist.render(memory.nodes)
    policy = {
        "preferred": [f"--preferred={nodes}"],
        "local": ["--localalloc"],
        "bind": [f"--membind={nodes}"],
        "interleave": [f"--interleave={nodes}"],
    }
    return (numactl, f"--physcpubind={cpulist.render(share.cpus)}", *policy.get(memory.policy, []), "--")
