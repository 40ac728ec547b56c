"""The schedulers by name, and which one a login node has."""

from __future__ import annotations

import os
from collections.abc import Mapping

from cpulaunch.batch.schedulers.flux import Flux
from cpulaunch.batch.schedulers.gridengine import GridEngine
from cpulaunch.batch.schedulers.lsf import Lsf
from cpulaunch.batch.schedulers.pbs import OpenPbs, Torque
from cpulaunch.batch.schedulers.slurm import Slurm
from cpulaunch.errors import UserError, shown
from cpulaunch.probe.programs import which
from cpulaunch.schedulers import commands
from cpulaunch.schedulers.base import Scheduler

SCHEDULERS: dict[str, type[Scheduler]] = {
    "slurm": Slurm,
    "torque": Torque,
    "openpbs": OpenPbs,
    "lsf": Lsf,
    "gridengine": GridEngine,
    "flux": Flux,
}
_ALIASES = {"pbs": "openpbs", "pbspro": "openpbs", "sge": "gridengine", "uge": "gridengine"}
_CHOICES = "--scheduler " + "|".join(SCHEDULERS)


def named(name: str) -> type[Scheduler]:
    key = name.strip().lower()
    try:
        return SCHEDULERS[_ALIASES.get(key, key)]
    except KeyError:
        raise UserError(f"{shown(name)} is not a scheduler that cpulaunch knows; use {_CHOICES}") from None


def installed(environ: Mapping[str, str]) -> type[Scheduler]:
    found: list[type[Scheduler]] = [kind for kind in (Slurm, Lsf, Flux) if which(kind.submit_command[0], environ)]
    found += _behind_qsub(environ)
    if len(found) != 1:
        seen = " and ".join(kind.title for kind in found) or "no scheduler"
        raise UserError(f"found {seen} on PATH; choose with {_CHOICES}")
    return found[0]


def _behind_qsub(environ: Mapping[str, str]) -> list[type[Scheduler]]:
    """Three schedulers have a qsub. Slurm's look-alike has no qconf or qmgr beside it."""
    qsub = which("qsub", environ)
    if not qsub:
        return []
    beside = {"PATH": os.path.dirname(qsub)}
    if which("qconf", beside):
        return [GridEngine]
    if not which("qmgr", beside):
        return []
    return [OpenPbs if "pbs_version" in commands.ask([qsub, "--version"], environ) else Torque]
