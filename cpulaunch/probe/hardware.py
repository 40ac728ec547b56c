"""Reads the machine, and what this job may use of it."""

from __future__ import annotations

import os
import re
import sys

from cpulaunch import cpulist
from cpulaunch.model import Core, Grant, Machine, MemoryLimit, NumaNode
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from cpulaunch.probe.topology import online_cpus, read_machine
from cpulaunch.process.commands import ask


def read_hardware(root: Root, recorded: bool) -> tuple[Machine, Grant]:
    if not recorded and not sys.platform.startswith("linux"):
        return _read_without_sysfs(sys.platform)
    mask = None if recorded else frozenset(os.sched_getaffinity(0))
    # Some containers have no sysfs, or one that is renumbered; the mask is what really holds.
    machine = read_machine(root, online_cpus(root) | (mask or frozenset()))
    return machine, read_grant(root, machine, mask)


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


def _read_without_sysfs(system: str) -> tuple[Machine, Grant]:
    """The little that macOS and Windows tell."""
    import psutil

    total = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    answer = ask(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], {}) if system == "darwin" else ""
    fast = int(answer) if answer.isdecimal() else total
    slow = max(total - fast, 0)
    width = max((os.cpu_count() or 1) // (fast + slow), 1)
    cores = tuple(
        Core(tuple(range(index * width, (index + 1) * width)), 0, 0, 0, index >= fast) for index in range(fast + slow)
    )
    cpus = frozenset(range(len(cores) * width))
    return Machine(cores, (NumaNode(0, cpus, True, {}),), system=system), Grant(cpus, cpus, frozenset({0}))


def read_load(machine: Machine, seconds: float | None = None) -> dict[int, float]:
    """The share of time that each CPU is busy: over the next `seconds`, or since this thread's last call."""
    import psutil

    # psutil lists the online CPUs in order, without their ids.
    return {cpu: load / 100 for cpu, load in zip(sorted(machine.cpus), psutil.cpu_percent(seconds, percpu=True))}
