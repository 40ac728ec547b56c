"""Builds the Scene of a job that we launch, or of one that is already running."""

from __future__ import annotations

import os
import re
import shlex

from cpulaunch.launch.job import Job
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from cpulaunch.probe.survey import read_hardware
from cpulaunch.watch import procfs
from cpulaunch.watch.scene import Scene

_MAX_COMMAND = 300


def planned_scene(job: Job) -> Scene:
    situation = job.situation
    shares = {rank.local_rank: rank.share for rank in job.plan.ranks}
    limits = [source.cpus for source in (situation.outer, situation.batch) if source and source.cpus]
    command = shlex.join(job.target.words) if job.target else ""
    quota, stat_path = _quota("self")
    return Scene(
        command[:_MAX_COMMAND],
        situation.machine,
        shares,
        job.plan.allocator,
        quota,
        stat_path,
        min(limits, default=None),
    )


def found_scene(pid: int) -> Scene:
    machine, _ = read_hardware(Root(), recorded=False)
    program, *args = procfs.command(pid)
    command = shlex.join([os.path.basename(program), *args])
    quota, stat_path = _quota(pid)
    return Scene(command[:_MAX_COMMAND], machine, {}, _allocator(procfs.environ(pid)), quota, stat_path)


def _quota(pid: int | str) -> tuple[float | None, str | None]:
    found = Cgroups(Root(), pid).cpu_quota()
    return (found[0], f"{found[1]}/cpu.stat") if found else (None, None)


def _allocator(environ: dict[str, str]) -> str:
    if preloaded := re.search(r"lib(\w+malloc)", environ.get("LD_PRELOAD", "")):
        return preloaded[1]
    return "glibc" if "glibc.malloc.mmap_max=0" in environ.get("GLIBC_TUNABLES", "") else "system"
