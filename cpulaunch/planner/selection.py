"""Narrows the grant to the CPUs that the user named."""

from __future__ import annotations

from cpulaunch import cpulist
from cpulaunch.errors import UserError
from cpulaunch.model import Machine
from cpulaunch.settings import Settings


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
