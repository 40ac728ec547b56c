"""What a profile entry is keyed by: the script, what its arguments select, and the kind of machine."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from cpulaunch.formatting import counted
from cpulaunch.model import Grant, Machine, Target

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")


def machine_kind(machine: Machine, grant: Grant) -> str:
    """The processor and the size of this job's share. CPU numbers are left out: they vary between jobs."""
    cores = machine.cores_within(grant.cpus)
    parts = [
        " ".join(machine.model.split()) or "unknown processor",
        counted(len({core.socket for core in cores}), "socket"),
        counted(len(cores), "core"),
        counted(sum(len(core.cpus) for core in cores), "CPU"),
    ]
    if grant.cpu_quota is not None and grant.cpu_quota < len(grant.cpus):
        parts.append(f"quota {grant.cpu_quota:.3g}")
    return ", ".join(parts)


def script_key(target: Target, folder: str) -> str:
    """A path is taken from the profile's folder, so that the project can move."""
    if target.kind == "module":
        return f"-m {target.name}"
    if not os.path.exists(target.name):
        return target.name
    parent, name = os.path.split(os.path.abspath(target.name))
    return os.path.relpath(os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))


def _words(args: Sequence[str]) -> list[str]:
    """`--model=vit` as `--model vit`."""
    return [part for word in args for part in word.split("=", 1)]


def _selectors(args: Sequence[str]) -> set[str]:
    """The words that may name another workload. Numbers and flags, like `--epochs 90`, seldom do."""
    return {word for word in _words(args) if not word.startswith("-") and not _NUMBER.fullmatch(word)}


def argument_fit(saved: Sequence[str], launched: Sequence[str]) -> tuple[int, int] | None:
    """How closely an entry's arguments describe a launch, larger for closer. None where they do not."""
    needed = _selectors(saved)
    if not needed <= _selectors(launched):
        return None
    return len(needed), -len(set(_words(saved)) ^ set(_words(launched)))
