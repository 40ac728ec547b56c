"""Reads the processor's model, sockets, NUMA nodes, L3 domains and cores from sysfs."""

from __future__ import annotations

from collections.abc import Callable

from cpulaunch.model import Core, Machine, NumaNode
from cpulaunch.probe.root import Root

CPUS = "/sys/devices/system/cpu"
NODES = "/sys/devices/system/node"
_ISA_FLAGS = {
    "avx2": {"avx2"},
    "avx512": {"avx512f"},
    "amx": {"amx_tile", "amx_bf16"},
    "bf16": {"avx512_bf16", "amx_bf16", "bf16", "svebf16"},
    "neon": {"asimd", "neon"},
    "sve": {"sve"},
}
# Favoured cores of one kind differ by a few percent; efficiency cores by a fifth or more.
_SLOW_BELOW = 0.82
_SPEED_FILES = ("cpu_capacity", "acpi_cppc/highest_perf", "cpufreq/cpuinfo_max_freq")


def online_cpus(root: Root) -> frozenset[int]:
    listed = root.ids(f"{CPUS}/online")
    if listed:
        return listed
    return frozenset(cpu for cpu in root.numbered(CPUS, "cpu") if root.text(f"{CPUS}/cpu{cpu}/online") != "0")


def read_machine(root: Root, online: frozenset[int]) -> Machine:
    def related(*names: str) -> Callable[[int], frozenset[int] | None]:
        def read(cpu: int) -> frozenset[int] | None:
            paths = (f"{CPUS}/cpu{cpu}/topology/{name}" for name in names)
            return next(filter(None, (root.ids(path + "_list", path) for path in paths)), None)

        return read

    threads = _partition(online, related("thread_siblings", "core_cpus"))
    leaders = frozenset(group[0] for group in threads)
    nodes = _read_nodes(root, online)
    node_of = {cpu: node.id for node in reversed(nodes) for cpu in node.cpus}
    socket_of = _sockets(root, leaders, related("core_siblings", "package_cpus"))
    unnamed = root.number(f"{CPUS}/cpu{min(online)}/topology/physical_package_id") == -1
    if unnamed and len(set(socket_of.values())) == len(leaders):
        # POWER's hypervisor hides the chips and calls each core a package. Its NUMA nodes are the chips.
        chips = sorted({node_of.get(cpu, -1) for cpu in leaders})
        socket_of = {cpu: chips.index(node_of.get(cpu, -1)) for cpu in leaders}
    caches = _partition(leaders, lambda cpu: _l3_cpus(root, cpu) or _same(socket_of, cpu))
    l3_of = {cpu: index for index, group in enumerate(caches) for cpu in group}
    slow = efficiency_cpus(root, threads)
    cores = [
        Core(group, socket_of[group[0]], node_of.get(group[0], -1), l3_of[group[0]], group[0] in slow)
        for group in threads
    ]
    cores.sort(key=lambda core: (core.socket, core.node, core.l3, core.cpus))
    return Machine(tuple(cores), nodes, *model_and_isa(root))


def _same(value_of: dict[int, int], cpu: int) -> frozenset[int]:
    return frozenset(other for other, value in value_of.items() if value == value_of[cpu])


def _partition(cpus: frozenset[int], related: Callable[[int], frozenset[int] | None]) -> list[tuple[int, ...]]:
    """Disjoint groups, whatever the firmware claims. Asks only once for each group, which keeps it fast."""
    left, groups = set(cpus), []
    for cpu in sorted(cpus):
        if cpu in left:
            group = (left & (related(cpu) or set())) | {cpu}
            left -= group
            groups.append(tuple(sorted(group)))
    return groups


def _sockets(root: Root, cpus: frozenset[int], package_of: Callable[[int], frozenset[int] | None]) -> dict[int, int]:
    """Numbers the sockets from 0, since package ids may be sparse (Arm, POWER) or all -1."""
    packages: dict[tuple[int, int], list[int]] = {}
    for group in _partition(cpus, package_of):
        package_id = root.number(f"{CPUS}/cpu{group[0]}/topology/physical_package_id")
        if package_id is not None and package_id >= 0:
            key = (package_id, 0)
        else:
            key = (-1, group[0] if package_of(group[0]) else 0)
        packages.setdefault(key, []).extend(group)
    return {cpu: index for index, key in enumerate(sorted(packages)) for cpu in packages[key]}


def _l3_cpus(root: Root, cpu: int) -> frozenset[int] | None:
    caches = f"{CPUS}/cpu{cpu}/cache"
    for index in reversed(root.numbered(caches, "index")):
        folder = f"{caches}/index{index}"
        if root.number(f"{folder}/level") == 3:
            return root.ids(f"{folder}/shared_cpu_list", f"{folder}/shared_cpu_map")
    return None


def _read_nodes(root: Root, online: frozenset[int]) -> tuple[NumaNode, ...]:
    ids = root.numbered(NODES, "node")
    if not ids:
        return (NumaNode(0, online, True, {}),)
    with_memory = root.ids(f"{NODES}/has_memory")
    nodes = []
    for node in ids:
        folder = f"{NODES}/node{node}"
        cpus = root.ids(f"{folder}/cpulist", f"{folder}/cpumap") or frozenset()
        if with_memory:
            has_memory = node in with_memory
        else:
            has_memory = root.fields(f"{folder}/meminfo").get(f"Node {node} MemTotal") != "0 kB"
        steps = [int(word) for word in (root.text(f"{folder}/distance") or "").split() if word.isdecimal()]
        nodes.append(NumaNode(node, cpus & online, has_memory, dict(zip(ids, steps)) if len(steps) == len(ids) else {}))
    return tuple(nodes)


def model_and_isa(root: Root) -> tuple[str, frozenset[str]]:
    # The first entry is enough, and the kernel is slow to produce the rest on a large machine.
    info = root.fields("/proc/cpuinfo", limit=4096)
    flags = set(info.get("flags", info.get("Features", "")).split())
    isa = {name for name, any_of in _ISA_FLAGS.items() if flags & any_of}
    model = info.get("model name") or info.get("cpu") or info.get("Processor") or ""
    if not model and "CPU part" in info:
        model = f"Arm {info.get('CPU implementer', '')} {info['CPU part']}"
    if model.startswith(("POWER7", "POWER8", "POWER9", "POWER1")):
        isa |= {"vsx", "mma"} if model.startswith("POWER1") else {"vsx"}
    return " ".join(model.split()), frozenset(isa)


def efficiency_cpus(root: Root, cores: list[tuple[int, ...]]) -> frozenset[int]:
    atoms = root.ids("/sys/devices/cpu_atom/cpus")
    if atoms and root.ids("/sys/devices/cpu_core/cpus"):
        return atoms | (root.ids("/sys/devices/cpu_lowpower/cpus") or frozenset())
    info = root.fields("/proc/cpuinfo", limit=4096)
    # Server parts have one kind of core, but rank them widely (AMD's preferred cores, Intel's SST).
    if any(line in info.get("model name", "") for line in ("Xeon", "EPYC", "Threadripper")):
        return frozenset()
    for name in _SPEED_FILES:
        if name.startswith("acpi") and info.get("vendor_id") == "AuthenticAMD":
            continue
        speeds = {}
        for core in cores:
            speed = root.number(f"/sys/devices/system/cpu/cpu{core[0]}/{name}")
            if not speed:
                break
            speeds[core] = speed
        else:
            limit = _SLOW_BELOW * max(speeds.values(), default=0)
            if slow := frozenset(cpu for core, speed in speeds.items() if speed < limit for cpu in core):
                return slow
    return frozenset()
