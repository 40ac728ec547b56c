"""Reads what this job may use of the machine."""

from __future__ import annotations

import re

from cpulaunch import cpulist
from cpulaunch.model import Grant, Machine, MemoryLimit
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root


def _allowed(status: dict[str, str], name: str) -> frozenset[int] | None:
    try:
        if f"{name}_allowed_list" in status:
            return cpulist.parse(status[f"{name}_allowed_list"])
        return cpulist.parse_mask(status.get(f"{name}_allowed", ""))
    except ValueError:
        return None


def _narrowed(ids: frozenset[int], limit: frozenset[int] | None) -> frozenset[int]:
    """A limit that leaves nothing is stale or another namespace's: the process runs, after all."""
    return (ids & limit if limit else ids) or ids


def _soft_limit(limits: str, name: str) -> int | None:
    found = re.search(rf"^Max {name} +(\d+) ", limits, re.MULTILINE)
    return int(found[1]) if found else None


def read_grant(root: Root, machine: Machine, mask: frozenset[int] | None = None) -> Grant:
    """`mask` is the live affinity mask; a recorded machine has it in /proc/self/status, if at all."""
    cgroups = Cgroups(root)
    status = root.fields("/proc/self/status")
    cpuset = _narrowed(machine.cpus, cgroups.cpuset("cpus"))
    cpus = _narrowed(machine.cpus, mask) if mask else _narrowed(cpuset, _allowed(status, "Cpus"))
    with_memory = frozenset(node.id for node in machine.nodes if node.has_memory)
    quota = cgroups.cpu_quota()
    first_mapping = (root.text("/proc/self/numa_maps", limit=128) or "").split() if len(machine.nodes) > 1 else []
    limits = root.text("/proc/self/limits") or ""
    # The kernel ignores this one, but schedulers without cgroups set it to the limit that they poll for.
    resident = _soft_limit(limits, "resident set")
    return Grant(
        cpus=cpus,
        cpuset=cpuset | cpus,
        memory_nodes=_narrowed(_narrowed(with_memory, cgroups.cpuset("mems")), _allowed(status, "Mems")),
        cpu_quota=quota[0] if quota else None,
        memory_limits=tuple(sorted([*cgroups.memory_limits(), *([MemoryLimit(resident, "")] if resident else [])])),
        address_space_limited=any(_soft_limit(limits, name) for name in ("address space", "data size")),
        memory_policy=first_mapping[1] if first_mapping[1:] else "default",
    )
