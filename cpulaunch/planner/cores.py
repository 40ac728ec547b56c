"""Narrows the grant to the CPUs that the user named, and divides the cores among ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from cpulaunch import cpulist
from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.model import Core, Machine, Note
from cpulaunch.settings import Settings

Item = TypeVar("Item")
_DOMAINS: dict[str, Callable[[Core], object]] = {
    "socket": lambda core: core.socket,
    "numa": lambda core: core.node,
    "l3": lambda core: (core.socket, core.l3),
    "core": lambda core: core.cpus,
}


def group_by(cores: Sequence[Core], domain: str) -> list[list[Core]]:
    groups: dict[object, list[Core]] = {}
    for core in cores:
        groups.setdefault(_DOMAINS[domain](core), []).append(core)
    return list(groups.values())


def even_parts(items: Sequence[Item], count: int) -> list[list[Item]]:
    size, extra = divmod(len(items), count)
    starts = [index * size + min(index, extra) for index in range(count + 1)]
    return [list(items[start:end]) for start, end in zip(starts, starts[1:])]


def per_domain(cores: list[Core], domain: str, drop_small: bool, notes: list[Note]) -> list[list[Core]]:
    """One group for each socket, node, L3 or core."""
    groups = group_by(cores, domain)
    largest = max(map(len, groups))
    kept = [group for group in groups if 2 * len(group) >= largest or not drop_small]
    if len(kept) < len(groups):
        idle = cpulist.render(
            cpu for group in groups if 2 * len(group) < largest for core in group for cpu in core.cpus
        )
        text = f"CPUs {idle} get no rank: their {domain} has under half the cores of the largest, and would slow all"
        notes.append(Note("small-domain", text, warning=True))
    return kept


def by_count(cores: list[Core], count: int, notes: list[Note]) -> list[list[Core]]:
    """`count` groups, which keep within sockets and nodes unless that would cost them a quarter of their cores."""
    if count > len(cores):
        text = (
            f"{count} ranks share {counted(len(cores), 'core')}, so each gets one thread; fewer ranks would be faster"
        )
        notes.append(Note("ranks-share-cores", text, warning=True))
        return [cores] * count
    return _aligned(cores, count, ("socket", "numa", "l3"))


def _aligned(cores: list[Core], count: int, domains: tuple[str, ...]) -> list[list[Core]]:
    if count == 1 or not domains:
        return even_parts(cores, count)
    groups = group_by(cores, domains[0])
    ranks: Counter[int] = Counter()
    for _ in range(count):
        ranks[max(range(len(groups)), key=lambda index: len(groups[index]) / (ranks[index] + 1))] += 1
    if 4 * min(len(groups[index]) // share for index, share in ranks.items()) <= 3 * (len(cores) // count):
        return even_parts(cores, count)
    return [part for index in sorted(ranks) for part in _aligned(groups[index], ranks[index], domains[1:])]


def by_size(cores: list[Core], size: int, count: int | None) -> list[list[Core]]:
    """Groups of `size` cores: `count` of them, or as many as fit."""
    fitting = len(cores) // size
    if (count or 1) > fitting:
        raise UserError(
            f"{counted(count or 1, 'rank')} of {counted(size, 'core')} do not fit in {counted(len(cores), 'core')}; "
            "lower --cores-per-rank or the number of ranks"
        )
    within = [group[start : start + size] for group in group_by(cores, "numa") for start in range(0, len(group), size)]
    within = [group for group in within if len(group) == size]
    across = [cores[index * size : (index + 1) * size] for index in range(fitting)]
    return (within if len(within) >= (count or fitting) else across)[:count]


def with_spare(groups: list[list[Core]], spare: list[Core]) -> list[list[Core]]:
    """Deals the cores that do not compute to the ranks on their socket, for loader workers."""
    dealt = [list(group) for group in groups]
    for cores in group_by(spare, "socket"):
        near = [group for group in dealt if any(core.socket == cores[0].socket for core in group)]
        local = [group for group in near if any(core.node == cores[0].node for core in group)] or near
        for group, part in zip(local, even_parts(cores, len(local)) if local else []):
            group.extend(part)
    return dealt


def _short(ids: set[int] | frozenset[int]) -> str:
    text = cpulist.render(ids)
    return text if len(text) <= 80 else text[:77] + "..."


def select_cpus(machine: Machine, granted: frozenset[int], settings: Settings) -> frozenset[int]:
    by_socket: dict[int, set[int]] = {}
    for core in machine.cores_within(granted):
        by_socket.setdefault(core.socket, set()).update(core.cpus)
    by_node = {node.id: set(node.cpus & granted) for node in machine.nodes if node.cpus & granted}
    chosen, flags = granted, []
    for flag, noun, named, members in (
        ("--sockets", "socket", settings.sockets, by_socket),
        ("--numa-nodes", "NUMA node", settings.numa_nodes, by_node),
        ("--cpus", "CPU", settings.cpus, {cpu: {cpu} for cpu in granted}),
    ):
        if named is None:
            continue
        if outside := set(named) - set(members):
            raise UserError(
                f"{flag}: this job may not use {noun} {_short(outside)}; choose from {_short(set(members))}"
            )
        chosen &= {cpu for member in named for cpu in members[member]}
        flags.append(flag)
    if not chosen:
        raise UserError(f"{' and '.join(flags)} have no CPU in common; drop one of them")
    return chosen


def names_cpus(settings: Settings) -> bool:
    """Whether the user said where to run, not only how wide."""
    return settings.cpus is not None or settings.affinity not in ("auto", "none")
