"""Gives each rank its CPUs, its number of threads, a place for its loader workers, and its memory nodes."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import NamedTuple

from cpulaunch import cpulist
from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.model import Core, MemoryPlan, Note, OuterRank, Share, Situation
from cpulaunch.planner.cores import by_count, by_size, group_by, names_cpus, per_domain, select_cpus, with_spare
from cpulaunch.planner.variables import users_threads
from cpulaunch.settings import Settings

_FAR = 255  # the largest NUMA distance


class Placement(NamedTuple):
    shares: list[Share]
    reasons: dict[str, str]


class _Cap(NamedTuple):
    threads: int  # for each rank
    reason: str


def place(situation: Situation, settings: Settings, notes: list[Note]) -> Placement:
    machine, outer = situation.machine, situation.outer
    granted = situation.grant.cpuset if outer and outer.default_binding else situation.grant.cpus
    cores = machine.cores_within(select_cpus(machine, granted, settings))
    working = working_cores(cores, settings, notes)
    spare = [] if len(working) == len(cores) else [core for core in cores if core.efficiency]
    groups, why = _groups(working, situation, settings, granted, notes)
    shared = len(groups) > len(working)
    groups = [cores] * len(groups) if shared else with_spare(groups, spare)

    computing = frozenset(core.cpus for core in working)
    slots = [_slots(group, computing, settings) for group in groups]
    widths = [1 if shared else len(own) for own in slots]
    if len(groups) > 1 and (settings.ddp is not None or outer):
        widths = [min(widths)] * len(groups)
    cap = thread_cap(situation, len(groups))
    asked = settings.threads or users_threads(situation)
    shares, thread_reason = [], ""
    for group, own, width in zip(groups, slots, widths):
        threads, thread_reason = _threads(width, asked, cap, settings, notes)
        # With cores to spare and no word on which, every job on the host would pick the same first ones.
        pinned = threads == width or (threads < width and names_cpus(settings)) or width < threads <= len(own)
        pinned &= not shared and settings.affinity != "none" and machine.system == "linux"
        shares.append(_share(group, own, threads, pinned, settings))
    if cap and len(groups) > (total := thread_cap(situation, 1) or cap).threads and not shared and not outer:
        notes.append(Note("oversubscribed", f"{len(groups)} ranks, but {total.reason}; fewer would be faster", True))
    if settings.whole_node and situation.batch and not outer and granted != machine.cpus:
        text = (
            f"the job is bound to {len(granted)} of this node's {len(machine.cpus)} CPUs; ask for more, as with --ppn"
        )
        notes.append(Note("node-not-whole", text, warning=2 * len(granted) <= len(machine.cpus)))
    if outer and len(shares) > 1:
        shares = [shares[outer.local_rank % len(shares)]]
    if (
        len(group_by(working, "socket")) > 1
        and len(groups) == 1
        and not outer
        and shares[0].pinned
        and not settings.split
    ):
        advice = "often faster: --split (any script), --ddp (a DDP script) or --sockets 0; `cpulaunch tune` finds out"
        notes.append(Note("several-sockets", f"one process spans several sockets; {advice}", warning=True))
    return Placement(shares, {"ranks": why, "threads": thread_reason, "loader": _loader_reason(shares[0], settings)})


def working_cores(cores: list[Core], settings: Settings, notes: list[Note]) -> list[Core]:
    fast = [core for core in cores if not core.efficiency]
    use_all = 3 * len(fast) < len(cores) if settings.efficiency_cores is None else settings.efficiency_cores
    if use_all or len(fast) in (0, len(cores)):
        return cores
    text = f"{counted(len(cores) - len(fast), 'efficiency core')} would set the pace, and serve loader workers only"
    notes.append(Note("efficiency-cores", text))
    return fast


def _groups(
    cores: list[Core], situation: Situation, settings: Settings, granted: frozenset[int], notes: list[Note]
) -> tuple[list[list[Core]], str]:
    """The computing cores of each rank on this node, and why."""
    if outer := situation.outer:
        count = outer.local_world_size if _shares_mask(outer, situation, granted) else 1
        why = f"local rank {outer.local_rank} of {outer.local_world_size}, started by {outer.launcher}"
        return by_count(cores, count, notes), why
    if settings.ddp is not None and settings.instances is not None:
        raise UserError("--ddp makes one world and --instances independent copies; give only one of them")
    per = settings.ddp if settings.ddp is not None else settings.instances
    size = settings.cores_per_rank
    if isinstance(per, str):
        groups = per_domain(cores, per, settings.ddp is not None, notes)
        if (cap := thread_cap(situation, 1)) and cap.threads < len(groups) and not size:
            return by_count(cores, cap.threads, notes), f"fewer ranks than one for each {per}: {cap.reason}"
        groups = [by_size(group, size, 1)[0] for group in groups] if size else groups
        return groups, f"one rank for each {per}"
    if size:
        return by_size(cores, size, per), f"{counted(size, 'core')} for each rank, as asked"
    if per is None:
        return [cores], "one process, as with plain python; more ranks would change the global batch size"
    return by_count(cores, per, notes), f"{counted(per, 'rank')}, as asked"


def _shares_mask(outer: OuterRank, situation: Situation, granted: frozenset[int]) -> bool:
    """Whether the other local ranks have these same CPUs, or the launcher has bound each to its own."""
    if outer.launcher == "torchrun" or outer.default_binding:
        return True
    if outer.cpus is not None and len(granted) <= outer.cpus:
        return False
    whole = len(situation.grant.cpuset)
    return len(granted) == whole or (outer.launcher != "openmpi" and 2 * len(granted) > whole)


def _slots(group: list[Core], computing: frozenset[tuple[int, ...]], settings: Settings) -> list[int]:
    """The CPUs for compute threads, in the order in which threads take them."""
    cores = [core for core in group if core.cpus in computing]
    # Cores for loaders come from those that do not compute anyway, then from the end.
    taken = max(settings.loader_cores - (len(group) - len(cores)), 0)
    if taken >= len(cores):
        raise UserError(
            f"--loader-cores {settings.loader_cores} leaves no core to compute on; "
            f"a rank has {counted(len(group), 'core')}, so use at most {len(group) - 1}"
        )
    cores = cores[: len(cores) - taken]
    if settings.affinity == "scatter":
        for domain in ("l3", "socket"):
            cores = [core for row in zip_longest(*group_by(cores, domain)) for core in row if core]
    threads = [core.cpus if settings.smt else core.cpus[:1] for core in cores]
    slots = [cpu for row in zip_longest(*threads) for cpu in row if cpu is not None]
    if settings.affinity == "explicit" and settings.cpus:
        order = {cpu: index for index, cpu in enumerate(settings.cpus)}
        slots.sort(key=order.__getitem__)
    return slots


def thread_cap(situation: Situation, ranks: int) -> _Cap | None:
    """The tightest limit on threads that is not a mask."""
    quota, batch, outer = situation.grant.cpu_quota, situation.batch, situation.outer
    caps = []
    if quota is not None:
        sharing = outer.local_world_size if outer else ranks
        caps.append(_Cap(math.floor(quota + 0.01) // sharing, f"the cgroup's quota is {quota:g} CPUs"))
    if outer and outer.cpus is not None:
        caps.append(_Cap(outer.cpus, f"{outer.launcher} granted this rank {counted(outer.cpus, 'CPU')}"))
    elif batch and batch.cpus is not None:
        sharing = outer.local_world_size if outer else ranks
        caps.append(_Cap(batch.cpus // sharing, f"{batch.scheduler} granted {counted(batch.cpus, 'CPU')}"))
    return min((cap._replace(threads=max(cap.threads, 1)) for cap in caps), default=None)


def _threads(width: int, asked: int | None, cap: _Cap | None, settings: Settings, notes: list[Note]) -> tuple[int, str]:
    room = min(width, cap.threads) if cap else width
    if asked is None:
        if cap and room < width:
            return room, cap.reason
        return room, "one for each hardware thread" if settings.smt else "one for each physical core"
    source = "--threads" if settings.threads else "your thread variables"
    if asked > room:
        limit = cap.reason if cap and room < width else f"a rank has room for {room}"
        note = Note("oversubscribed", f"{asked} threads from {source}, but {limit}; {room} would be faster", True)
        if note not in notes:
            notes.append(note)
    return asked, f"set by {source}"


def _share(group: list[Core], slots: list[int], threads: int, pinned: bool, settings: Settings) -> Share:
    cpus = sorted(cpu for core in group for cpu in core.cpus)
    compute = slots[:threads] if pinned else slots
    if settings.loader_cores:
        busy = set(slots)
        free = [core for core in group if busy.isdisjoint(core.cpus)]
        loader = sorted(cpu for core in free for cpu in core.cpus)
    else:
        loader = sorted(set(cpus) - set(compute)) if pinned else []
    return Share(tuple(cpus), tuple(compute), tuple(loader or cpus), threads, pinned)


def _loader_reason(share: Share, settings: Settings) -> str:
    if share.loader_cpus == share.cpus:
        return "workers float over the rank's CPUs"
    kind = "cores of their own" if settings.loader_cores else "the CPUs that do not compute"
    return f"workers run on {kind} ({cpulist.readable(share.loader_cpus)})"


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
