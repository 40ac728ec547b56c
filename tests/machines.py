"""Builds the /sys and /proc of imaginary machines."""

from cpulaunch import cpulist
from cpulaunch.model import Core, Grant, Machine, NumaNode, Runtime, Situation

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"


def machine(sockets=2, cores=4, threads=2, nodes=1, l3s=1, efficiency=0, adjacent=False):
    """`cores` (the last `efficiency` of them slow), `nodes` and `l3s` are per socket."""
    total, built = sockets * cores, []
    for index in range(total):
        socket, within = divmod(index, cores)
        cpus = tuple(index * threads + t if adjacent else index + t * total for t in range(threads))
        node, l3 = socket * nodes + within * nodes // cores, socket * l3s + within * l3s // cores
        built.append(Core(cpus, socket, node, l3, within >= cores - efficiency))
    ids = range(sockets * nodes)
    numa = tuple(
        NumaNode(
            node,
            frozenset(cpu for core in built if core.node == node for cpu in core.cpus),
            True,
            {other: 10 if other == node else 12 if other // nodes == node // nodes else 21 for other in ids},
        )
        for node in ids
    )
    return Machine(tuple(built), numa, "Test CPU")


def situation(hardware=None, cpus=None, environ=None, runtime=None, batch=None, outer=None, **grant):
    hardware = hardware or machine()
    allowed = cpulist.parse(cpus) if cpus else hardware.cpus
    grant = {"cpuset": hardware.cpus, "memory_nodes": frozenset(node.id for node in hardware.nodes), **grant}
    runtime = runtime or Runtime(glibc=(2, 36), huge_pages="madvise", torch_version="2.13.0")
    return Situation(hardware, Grant(allowed, **grant), runtime, environ or {}, batch, outer)


def write(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


def sysroot(root, hardware=None, masks_only=False, **shape):
    """Writes a machine under `root`. Old kernels have `masks_only`."""
    hardware = hardware or machine(**shape)
    files = {
        f"{CPU}/online": cpulist.render(hardware.cpus),
        "proc/cpuinfo": f"model name\t: {hardware.model}",
    }

    def group(list_name, mask_name, cpus):
        digits = f"{sum(1 << cpu for cpu in cpus):x}"
        digits = digits.zfill(-(-len(digits) // 8) * 8)
        mask = ",".join(digits[start : start + 8] for start in range(0, len(digits), 8))
        files.update({mask_name: mask} if masks_only else {list_name: cpulist.render(cpus)})

    hybrid = any(core.efficiency for core in hardware.cores)
    for core in hardware.cores:
        package = [cpu for other in hardware.cores if other.socket == core.socket for cpu in other.cpus]
        cache = [cpu for other in hardware.cores if other.l3 == core.l3 for cpu in other.cpus]
        for cpu in core.cpus:
            topology, l3 = f"{CPU}/cpu{cpu}/topology", f"{CPU}/cpu{cpu}/cache/index3"
            group(f"{topology}/thread_siblings_list", f"{topology}/thread_siblings", core.cpus)
            group(f"{topology}/core_siblings_list", f"{topology}/core_siblings", package)
            group(f"{l3}/shared_cpu_list", f"{l3}/shared_cpu_map", cache)
            files.update({f"{topology}/physical_package_id": core.socket, f"{l3}/level": 3})
            files.update({f"{CPU}/cpu{cpu}/cpu_capacity": 400 if core.efficiency else 1024} if hybrid else {})
    for node in hardware.nodes:
        folder = f"{NODE}/node{node.id}"
        group(f"{folder}/cpulist", f"{folder}/cpumap", node.cpus)
        files[f"{folder}/meminfo"] = f"Node {node.id} MemTotal: {node.has_memory << 24} kB"
        files[f"{folder}/distance"] = " ".join(map(str, node.distances.values()))
    return write(root, files)
