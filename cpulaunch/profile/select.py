"""Picks the entry that fits a launch best, if the file may be trusted with it."""

from __future__ import annotations

import fnmatch
import os
import stat

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.model import Target
from cpulaunch.profile.keys import argument_fit, script_key
from cpulaunch.profile.reading import Entry, read_entries

# What a stranger's file may set: nothing that loads a library, starts a program or names a path.
HARMLESS = frozenset({
    "sockets", "numa_nodes", "cpus", "threads", "smt", "efficiency_cores", "loader_cores", "memory",
    "affinity", "spin", "huge_pages", "workers", "prefetch", "persistent_workers", "fast", "channels_last",
    "fused_optimizer", "flush_denormals", "fast_mkl", "bf16", "ddp",
})  # fmt: skip
BUILT_IN = {"allocator": ("auto", "glibc", "system"), "omp": ("auto",)}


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
    pattern = os.path.normpath(entry.script.strip())
    return 2 if pattern == script else 1 if fnmatch.fnmatchcase(script, pattern) else None


def best_entry(entries: list[Entry], script: str, args: tuple[str, ...], machine: str) -> Entry | None:
    """The most specific entry that fits; of equals, the last."""
    ranked = []
    for index, entry in enumerate(entries):
        fit = (_script_match(entry, script), _match(entry.machine, machine), argument_fit(entry.args, args))
        if None not in fit:
            ranked.append((fit, index))
    return entries[max(ranked)[1]] if ranked else None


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


def select_entry(path: str, target: Target, machine: str, named: bool) -> Entry | None:
    """A file that was merely lying there, and is someone else's, costs a note and never the run."""
    try:
        entries = read_entries(path)
    except UserError as error:
        if named or not distrust(path):
            raise
        say(f"not using {path}: {error}")
        return None
    script = script_key(target, os.path.dirname(path))
    entry = best_entry(entries, script, target.args, machine)
    if entry is None:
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
