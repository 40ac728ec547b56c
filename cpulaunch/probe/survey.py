"""Gathers all that the planner needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from cpulaunch.errors import UserError, shown
from cpulaunch.model import Grant, Machine, Situation
from cpulaunch.probe.grant import read_grant
from cpulaunch.probe.portable import read_portable
from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import LIBRARIES, read_runtime
from cpulaunch.probe.topology import online_cpus, read_machine
from cpulaunch.schedulers.detect import read_batch, read_outer_rank
from cpulaunch.settings import Settings


def open_root(sysroot: str | None) -> Root:
    if sysroot is None:
        return Root()
    if os.path.isfile(sysroot):
        from cpulaunch.probe.capture import ArchiveRoot

        root: Root = ArchiveRoot(sysroot)
    else:
        root = Root(os.path.abspath(sysroot))
    if not online_cpus(root):
        raise UserError(
            f"--sysroot: {shown(sysroot, 200)} has no CPUs in sys/devices/system/cpu; "
            "give a capture, or the folder that holds sys/ and proc/"
        )
    return root


def read_hardware(root: Root, recorded: bool) -> tuple[Machine, Grant]:
    if not recorded and not sys.platform.startswith("linux"):
        return read_portable(sys.platform)
    mask = None if recorded else frozenset(os.sched_getaffinity(0))
    # Some containers have no sysfs, or one that is renumbered; the mask is what really holds.
    machine = read_machine(root, online_cpus(root) | (mask or frozenset()))
    return machine, read_grant(root, machine, mask)


def survey(
    settings: Settings,
    python: str,
    environ: Mapping[str, str],
    sysroot: str | None = None,
    *,
    thorough: bool = False,
) -> Situation:
    """With `thorough`, every allocator and OpenMP runtime is looked for, not only those that are asked for."""
    root = open_root(sysroot)
    machine, grant = read_hardware(root, sysroot is not None)
    wanted = [name for name in LIBRARIES if thorough or name in (settings.allocator, settings.omp)]
    runtime = read_runtime(root, python, environ, wanted)
    if sysroot is not None:
        return Situation(machine, grant, runtime._replace(network_tmp=None, local_tmp=None), environ)
    batch = read_batch(environ, settings.whole_node, settings.scheduler)
    return Situation(machine, grant, runtime, environ, batch, read_outer_rank(environ))
