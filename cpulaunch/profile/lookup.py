"""Finds the entry for a launch: by script, arguments and kind of machine. Without a file, two `stat` calls."""

from __future__ import annotations

import fnmatch
import os
import re
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.formatting import counted
from cpulaunch.model import Grant, Machine, Note, Target
from cpulaunch.process.commands import which
from cpulaunch.settings.accelerations import FAST

if TYPE_CHECKING:
    from cpulaunch.profile.file import Entry

FILE_NAME = "cpulaunch.toml"
_NUMBER = r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?"
# What a stranger's file may set: nothing that loads a library, starts a program or names a path.
HARMLESS = frozenset({
    "sockets", "numa_nodes", "cpus", "threads", "smt", "efficiency_cores", "loader_cores", "memory", "affinity",
    "spin", "huge_pages", "workers", "prefetch", "persistent_workers", "fast", *FAST, "bf16", "ddp",
    "flush_denormals", "int16",
})  # fmt: skip
BUILT_IN = {"allocator": ("auto", "glibc", "system"), "omp": ("auto",)}


def profile_path(target: Target, choice: str | None) -> str | None:
    """The chosen file; else the one in the working directory; else the one beside the script."""
    if choice is not None:
        if choice.strip().lower() == "none":
            return None
        path = os.path.expanduser(choice)
        return os.path.join(path, FILE_NAME) if os.path.isdir(path) else path
    beside = os.path.join(os.path.dirname(target.name), FILE_NAME)
    return next((path for path in (FILE_NAME, beside) if os.path.isfile(path)), None)


def find_profile(
    target: Target, machine: Machine, grant: Grant, choice: str | None, notes: list[Note]
) -> tuple[dict[str, Any], str] | None:
    """Setting values by field name, and a label for the launcher's line."""
    path = profile_path(target, choice)
    if path is None:
        return None
    entry = _select_entry(path, target, machine_kind(machine, grant), choice is not None, notes)
    if entry is None:
        return None
    label = f"{path}:{entry.line}"
    # On a larger node, a job of the same size may have been given other sockets.
    granted = {core.socket for core in machine.cores_within(grant.cpus)}
    if not granted.issuperset(entry.settings.get("sockets", ())):
        say(f"not using {label}: this job does not have the sockets that it names")
        return None
    return dict(entry.settings), label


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
    return {word for word in _words(args) if not word.startswith("-") and not re.fullmatch(_NUMBER, word)}


def argument_fit(saved: Sequence[str], launched: Sequence[str]) -> tuple[int, int] | None:
    """How closely an entry's arguments describe a launch, larger for closer. None where they do not."""
    needed = _selectors(saved)
    if not needed <= _selectors(launched):
        return None
    return len(needed), -len(set(_words(saved)) ^ set(_words(launched)))


def _match(pattern: str | None, text: str) -> int | None:
    if pattern is None:
        return 0
    pattern, text = " ".join(pattern.lower().split()), " ".join(text.lower().split())
    if pattern == text:
        return 2
    return 1 if fnmatch.fnmatchcase(text, pattern) else None


def _script_match(entry: Entry, script: str) -> int | None:
    if entry.script is None:
        return 0
    return 2 if entry.script == script else 1 if fnmatch.fnmatchcase(script, entry.script) else None


def best_entry(entries: list[Entry], script: str, args: tuple[str, ...], machine: str) -> Entry | None:
    """The most specific entry that fits; of equals, the last."""
    ranked = []
    for index, entry in enumerate(entries):
        fit = (_script_match(entry, script), _match(entry.machine, machine), argument_fit(entry.args, args))
        if None not in fit:
            ranked.append((fit, index))
    return entries[max(ranked)[1]] if ranked else None


def _never_matches(entry: Entry, folder: str, machine: str) -> str | None:
    """Why no launch can fit the entry, with the fix."""
    script, kind = entry.script, entry.machine
    if kind is not None and not re.search(r"[*?\[]|\d cpus?(, quota \S+)?$", " ".join(kind.lower().split())):
        return f"{shown(kind)} is no whole kind of machine; put * around a part of one, such as {machine!r}"
    if script is None or re.search(r"[*?\[]|^-m \S+$|^-$", script):
        return None
    if script and (os.path.exists(os.path.join(folder, script)) or which(script, os.environ)):
        return None
    return (
        f'there is no script {shown(script, 200)}; give its path from this file or "-m MODULE", and arguments in args'
    )


def distrust(path: str) -> str | None:
    """Why someone else may have written the file, with the fix."""
    if not hasattr(os, "geteuid"):
        return None
    status = os.stat(path)
    if status.st_uid != os.geteuid():
        return "belongs to another user; read it, and copy it to make it yours"
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)):
        return "may be changed by others; chmod go-w it"
    return None


def _is_private_group(group: int) -> bool:
    import grp
    import pwd

    try:
        found, user = grp.getgrgid(group), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return found.gr_name == user and set(found.gr_mem) <= {user}


def _select_entry(path: str, target: Target, machine: str, named: bool, notes: list[Note]) -> Entry | None:
    """A file that was merely lying there, and is someone else's, costs a note and never the run."""
    from cpulaunch.profile.file import read_entries

    try:
        entries = read_entries(path)
    except UserError as error:
        if named or not distrust(path):
            raise
        say(f"not using {path}: {error}")
        return None
    script = script_key(target, os.path.dirname(path))
    entry = best_entry(entries, script, target.args, machine)
    if entry is None and os.path.islink(target.name):
        linked = script_key(target._replace(name=os.path.realpath(target.name)), os.path.dirname(path))
        entry = best_entry(entries, linked, target.args, machine)
    faults = ((other.line, _never_matches(other, os.path.dirname(path), machine)) for other in entries)
    if fault := next((f"{path}:{line}: this entry can never match: {why}" for line, why in faults if why), None):
        notes.append(Note("profile-never-matches", fault, warning=True))
    if entry is None:
        text = f"{path} has no entry for {script} with these arguments on {machine!r}"
        notes.append(Note("profile-unused", text, warning=named and not fault))
        return None
    risky = [
        name for name, value in entry.settings.items() if name not in HARMLESS and value not in BUILT_IN.get(name, ())
    ]
    reason = distrust(path) if risky else None
    if reason is None:
        return entry
    message = f"{path} sets {', '.join(risky)}, but {reason}"
    if named:
        raise UserError(message)
    say(f"not using the profile: {message}")
    return None
