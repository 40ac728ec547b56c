"""`cpulaunch topo`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Optional

import typer

from cpulaunch import cpulist
from cpulaunch.console import say
from cpulaunch.formatting import counted
from cpulaunch.model import JSON_SCHEMA, Core, Grant, Machine
from cpulaunch.planner.cores import group_by
from cpulaunch.probe.capture import open_root, write_capture
from cpulaunch.probe.hardware import read_hardware

_CORES_PER_ROW = 32


def topo(
    as_json: bool = typer.Option(False, "--json", help="Print the usable CPUs as JSON."),
    sysroot: Optional[str] = typer.Option(None, metavar="PATH", help="Read a recorded machine: a folder or a capture."),
    capture: Optional[str] = typer.Option(None, metavar="FILE", help="Record this machine, for a bug report."),
) -> None:
    """Show the machine's sockets and cores, and this job's share of them."""
    root = open_root(sysroot)
    machine, grant = read_hardware(root, sysroot is not None)
    if capture:
        write_capture(root, capture)
        say(f"wrote {capture}; replay it with --sysroot")
    if as_json:
        print(json.dumps(to_json(machine, grant)))
    elif not capture:
        _draw(machine, grant)


def _cpus(cores: Sequence[Core]) -> list[int]:
    return sorted(cpu for core in cores for cpu in core.cpus)


def to_json(machine: Machine, grant: Grant) -> dict[str, object]:
    cores = machine.cores_within(grant.cpus)
    return {
        "schema": JSON_SCHEMA,
        "model": machine.model,
        "isa": sorted(machine.isa),
        "cpus": _cpus(cores),
        "cores": [list(core.cpus) for core in cores],
        "sockets": [_cpus(group) for group in group_by(cores, "socket")],
        "l3": [_cpus(group) for group in group_by(cores, "l3")],
        "numa": [
            {"id": node.id, "cpus": sorted(node.cpus & grant.cpus)} for node in machine.nodes if node.cpus & grant.cpus
        ],
        "memory_nodes": sorted(grant.memory_nodes),
        "efficiency_cpus": _cpus([core for core in cores if core.efficiency]),
        "cpu_quota": grant.cpu_quota,
        "memory_limit": grant.memory_limits[0].bytes if grant.memory_limits else None,
    }


def _size(cores: Sequence[Core]) -> str:
    sockets = counted(len(group_by(cores, "socket")), "socket")
    return f"{sockets}, {counted(len(cores), 'core')}, {counted(len(_cpus(cores)), 'CPU')}"


def _draw(machine: Machine, grant: Grant) -> None:
    from rich.console import Console
    from rich.panel import Panel
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False, markup=False, emoji=False)
    marks = "#+e." if console.options.ascii_only else "■◧▪·"

    def mark(core: Core) -> Text:
        usable = len(grant.cpus.intersection(core.cpus))
        kind = 3 if not usable else 2 if core.efficiency else 0 if usable == len(core.cpus) else 1
        return Text(marks[kind], style=("green", "yellow", "cyan", "dim")[kind])

    def table(cores: Sequence[Core], label: str) -> Table:
        grid = Table.grid(padding=(0, 2))
        for width in (None, None, 24):
            grid.add_column(overflow="fold", max_width=width)
        for group in group_by(cores, label):
            caches = [
                Text().join(map(mark, cache[start : start + _CORES_PER_ROW]))
                for cache in group_by(group, "l3")
                for start in range(0, len(cache), _CORES_PER_ROW)
            ]
            name = f"node {group[0].node}" if group[0].node >= 0 else "no node"
            grid.add_row(name, Text(" ").join(caches), cpulist.readable(_cpus(group)))
        return grid

    isa = f" ({' '.join(sorted(machine.isa))})" if machine.isa else ""
    console.print(f"{machine.model or 'Unknown processor'}{isa}", style="bold")
    console.print(f"{_size(machine.cores)}, {counted(len(machine.nodes), 'NUMA node')}")
    sockets = group_by(machine.cores, "socket")
    if len(sockets) > 16:  # some hypervisors call each core a socket
        console.print(Panel(table(machine.cores, "numa"), title="all sockets", title_align="left", expand=False))
    for cores in sockets if len(sockets) <= 16 else ():
        title = f"socket {cores[0].socket}: {counted(len(cores), 'core')}"
        console.print(Panel(table(cores, "numa"), title=title, title_align="left", expand=False))
    legend = zip(marks, ("core", "partly ours", "efficiency core", "not ours"))
    console.print("  ".join(f"{sign} {name}" for sign, name in legend) + "  (a gap: another L3)", style="dim")
    share = [f"{_size(machine.cores_within(grant.cpus))} ({cpulist.readable(grant.cpus)})"]
    share += [f"a quota of {grant.cpu_quota:g} CPUs"] if grant.cpu_quota else []
    share += [f"{grant.memory_limits[0].bytes / 2**30:.1f} GiB of memory"] if grant.memory_limits else []
    console.print("This job may use " + "; ".join(share))
