"""The schedulers by name. A module is imported only when its scheduler is named, or its variables are set."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from cpulaunch.errors import UserError, shown

if TYPE_CHECKING:
    from cpulaunch.schedulers.base import Scheduler


class Entry(NamedTuple):
    module: str
    cls: str
    variables: tuple[str, ...]  # a job has one of them; the first holds its id
    aliases: tuple[str, ...] = ()


# Of two that claim a job the first wins: Flux runs inside the others' jobs, and Slurm's wrappers imitate the rest.
SCHEDULERS = {
    "flux": Entry("flux", "Flux", ("FLUX_JOB_ID", "FLUX_URI")),
    "slurm": Entry("slurm", "Slurm", ("SLURM_JOB_ID",)),
    "torque": Entry("pbs", "Torque", ("PBS_JOBID",)),
    "openpbs": Entry("pbs", "OpenPbs", ("PBS_JOBID",), ("pbs", "pbspro")),
    "lsf": Entry("lsf", "Lsf", ("LSB_JOBID",)),
    "gridengine": Entry("gridengine", "GridEngine", ("JOB_ID",), ("sge", "uge")),
}
_CHOICES = "--scheduler " + "|".join(SCHEDULERS)


def named(name: str) -> type[Scheduler]:
    for key, entry in SCHEDULERS.items():
        if name.strip().lower() in (key, *entry.aliases):
            scheduler: type[Scheduler] = getattr(import_module(f"cpulaunch.schedulers.{entry.module}"), entry.cls)
            return scheduler
    raise UserError(f"{shown(name)} is not a scheduler that cpulaunch knows; use {_CHOICES}")


def present(environ: Mapping[str, str]) -> list[type[Scheduler]]:
    """Those whose variables are set."""
    return [named(key) for key, entry in SCHEDULERS.items() if any(map(environ.get, entry.variables))]


def installed(environ: Mapping[str, str]) -> type[Scheduler]:
    """The one that this login node submits to."""
    found = [scheduler for scheduler in map(named, SCHEDULERS) if scheduler.installed(environ)]
    if len(found) != 1:
        seen = " and ".join(scheduler.title for scheduler in found) or "no scheduler"
        raise UserError(f"found {seen} on PATH; choose with {_CHOICES}")
    return found[0]
