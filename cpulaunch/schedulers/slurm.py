"""Slurm's allocation. Its CPUs are hardware threads."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cpulaunch.errors import UserError, shown
from cpulaunch.model import BatchJob, Host, Note
from cpulaunch.schedulers.hostlist import MAX_HOSTS, expand, too_many_hosts
from cpulaunch.schedulers.reading import count_in, own_position

# Slurm numbers its batch, extern and interactive steps from here.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def in_task(environ: Mapping[str, str]) -> bool:
    """Whether srun started this. A batch script has SLURM_PROCID too, and `srun --pty` gives a shell."""
    step = environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ


def counts_per_node(environ: Mapping[str, str], name: str) -> list[int]:
    """`72(x2),36` is 72, 72, 36."""
    counts: list[int] = []
    for item in environ[name].split(",") if environ.get(name, "").strip() else []:
        match = re.fullmatch(r"([1-9][0-9]{0,6})(?:\(x([1-9][0-9]{0,8})\))?", item.strip())
        if not match:
            raise UserError(f"{name}: {shown(environ[name])} is not a list of counts such as 72(x2),36")
        if len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise too_many_hosts(name)
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def step_hosts(environ: Mapping[str, str]) -> list[str]:
    return _names(environ, "SLURM_STEP_NODELIST") or _names(environ, "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def tasks_here(environ: Mapping[str, str]) -> int | None:
    name = "SLURM_STEP_TASKS_PER_NODE" if "SLURM_STEP_TASKS_PER_NODE" in environ else "SLURM_TASKS_PER_NODE"
    tasks, node = counts_per_node(environ, name), count_in(environ, "SLURM_NODEID", 0) or 0
    return tasks[node] if node < len(tasks) else None


def step_cpus(environ: Mapping[str, str]) -> int | None:
    """The CPUs of all of this step's tasks on this node."""
    per_task = count_in(environ, "SLURM_CPUS_PER_TASK")
    limits = [count_in(environ, "SLURM_CPUS_ON_NODE"), per_task and per_task * (tasks_here(environ) or 1)]
    return min(filter(None, limits), default=None)


def _names(environ: Mapping[str, str], *variables: str) -> list[str]:
    return next((expand(environ[name], name) for name in variables if environ.get(name, "").strip()), [])


def read(environ: Mapping[str, str]) -> BatchJob:
    job_id = environ["SLURM_JOB_ID"]
    if in_task(environ):  # a step is all that its tasks may use, however large the job
        cpus = step_cpus(environ)
        return BatchJob("slurm", job_id, tuple(Host(name, cpus) for name in step_hosts(environ)), cpus)
    names = _names(environ, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    counts = counts_per_node(environ, "SLURM_JOB_CPUS_PER_NODE")
    if names and counts and len(counts) != len(names):
        raise UserError(
            f"SLURM_JOB_NODELIST names {len(names)} nodes and SLURM_JOB_CPUS_PER_NODE counts {len(counts)}; "
            "leave both as Slurm set them"
        )
    here = count_in(environ, "SLURM_CPUS_ON_NODE")
    hosts = tuple(Host(name, counts[index] if counts else here) for index, name in enumerate(names))
    position = own_position(hosts, environ)
    if position is not None:
        return BatchJob("slurm", job_id, hosts, hosts[position].cpus)
    if here or not hosts:
        return BatchJob("slurm", job_id, hosts, here or count_in(environ, "SLURM_CPUS_PER_TASK"))
    elsewhere = Note("outside-allocation", f"this machine is not a node of Slurm job {job_id}; srun reaches them")
    return BatchJob("slurm", job_id, hosts, None, notes=(elsewhere._replace(warning=len(hosts) == 1),))
