"""What the readers of all schedulers share."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text
from cpulaunch.model import Host
from cpulaunch.probe.programs import which
from cpulaunch.schedulers.hostlist import MAX_HOSTS, same_host, too_many_hosts

Entry = TypeVar("Entry")
MAX_NODE_FILE_BYTES = 32 << 20
QUERY_SECONDS = 15


def whole_number(text: str, source: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()) or int(text) < least:
        raise UserError(f"{source}: {shown(text)} is not a whole number of {least} or more; correct or remove it")
    return int(text)


def count_in(environ: Mapping[str, str], name: str, least: int = 1) -> int | None:
    return whole_number(environ[name], name, least) if environ.get(name, "").strip() else None


def own_name(environ: Mapping[str, str]) -> str:
    """Slurm's name for a node need not be its hostname."""
    return environ.get("SLURMD_NODENAME") or os.uname().nodename


def own_position(hosts: Sequence[Host], environ: Mapping[str, str]) -> int | None:
    name = own_name(environ)
    return next((position for position, host in enumerate(hosts) if same_host(host.name, name)), None)


def merge_slots(slots: Iterable[tuple[str, int]], source: str) -> tuple[Host, ...]:
    """One Host per name, in order of first mention, with the sum of its slots."""
    names: dict[str, str] = {}
    totals: dict[str, int] = {}
    for name, count in slots:
        first_spelling = names.setdefault(name.lower(), name)
        totals[first_spelling] = totals.get(first_spelling, 0) + count
    if len(totals) > MAX_HOSTS:
        raise too_many_hosts(source)
    return tuple(Host(name, count) for name, count in totals.items())


def read_node_file(path: str, what: str, parse: Callable[[str, str], Entry]) -> list[Entry]:
    """`parse(text, where)` of each line with something on it. A # starts a comment."""
    lines = read_text(path, what, MAX_NODE_FILE_BYTES).split("\n")
    # A file with a line per slot repeats each line dozens of times, so parse each only once.
    entries: dict[str, Entry | None] = {}
    for number, line in enumerate(lines, 1):
        if line not in entries:
            text = line.partition("#")[0].strip()
            entries[line] = parse(text, f"{path} line {number}") if text else None
    found = [entry for entry in map(entries.get, lines) if entry is not None]
    if not found:
        raise UserError(f"the {what} {path!r} names no host; it needs one on each line")
    return found


def query(environ: Mapping[str, str], program: str, *arguments: str) -> str | None:
    """What a scheduler's command prints, or None where it is missing, slow or refuses."""
    import subprocess

    path = which(program, environ)
    if not path:
        return None
    try:
        done = subprocess.run(
            [path, *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=QUERY_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else None
