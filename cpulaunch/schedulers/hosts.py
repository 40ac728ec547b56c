"""Host names, bracket lists such as `n[01-03,7],gpu1`, node files, and the counts that go with them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text
from cpulaunch.model import Host

Entry = TypeVar("Entry")
MAX_HOSTS = 100_000
MAX_NODE_FILE_BYTES = 32 << 20
MAX_NODE_FILE_LINES = 2_000_000
_MAX_PARSED_LENGTH = 8 << 20
_MAX_LIST_LENGTH = 4 << 20

# No leading dash and no shell syntax, since a name becomes an argument of ssh or of a scheduler's launcher.
_HOST = r"(\w[\w.-]*@)?[\w:][\w.:%-]{0,252}"
_ITEM = r"(?:[^\s,\[\]]+|\[[^\[\]]*\]){1,600}"  # more pieces make no host name, and cost memory
_BRACKETS = r"\[([^\[\]]*)\]"
_SPAN = r"([0-9]{1,9})(?:-([0-9]{1,9}))?"


def checked_host(name: str, source: str) -> str:
    if not re.fullmatch(_HOST, name, re.ASCII):
        raise UserError(f"{source}: {shown(name)} is not a host name; use letters, digits, dots and dashes")
    return name


def same_host(one: str, other: str) -> bool:
    """Schedulers mix short and qualified names, so `n1` is `n1.cluster`; `n1.a` is not `n1.b`."""
    one, other = (name.rpartition("@")[2].lower() for name in (one, other))
    return one == other or one.startswith(other + ".") or other.startswith(one + ".")


def expand(text: str, source: str) -> list[str]:
    """The hosts of a list, in its order. `source` names the list in errors."""
    if len(text) > _MAX_LIST_LENGTH:
        raise UserError(f"{source}: the host list is over {_MAX_LIST_LENGTH >> 20} MiB; write ranges such as n[01-99]")
    items = re.findall(_ITEM, text)
    if not items or re.sub(_ITEM, "", text).replace(",", "").strip():
        raise UserError(f"{source}: {shown(text)} is not a host list such as n[01-03,07]")
    hosts: list[str] = []
    for item in items:
        choices, room = [], MAX_HOSTS - len(hosts)
        for index, part in enumerate(re.split(_BRACKETS, item)):
            choices.append(_numbers(part, source, room) if index % 2 else [part])
            room //= len(choices[-1])  # each group multiplies the names
            if not room:
                raise too_many_hosts(source)
        hosts += (checked_host("".join(pieces), source) for pieces in itertools.product(*choices))
    return hosts


def too_many_hosts(source: str) -> UserError:
    return UserError(f"{source} names more than {MAX_HOSTS:,} hosts, which is the limit")


def _numbers(spans: str, source: str, room: int) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        match = re.fullmatch(_SPAN, span.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"{source}: {shown(span)} is not a number or a rising range such as 01-03")
        first, last = int(match[1]), int(match[2] or match[1])
        if len(numbers) + last - first >= room:
            raise too_many_hosts(source)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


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
    content = read_text(path, what, MAX_NODE_FILE_BYTES)
    if content.count("\n") > MAX_NODE_FILE_LINES:
        raise UserError(f"the {what} {path!r} has over {MAX_NODE_FILE_LINES:,} lines; check that it is the right file")
    lines = content.split("\n")
    # A file with a line per slot repeats each line dozens of times, so parse each only once.
    entries: dict[str, Entry | None] = dict.fromkeys(lines)
    if len(entries) > MAX_HOSTS + 1:
        raise UserError(f"the {what} {path!r} has over {MAX_HOSTS:,} different lines; check that it is the right file")
    if sum(map(len, entries)) > _MAX_PARSED_LENGTH:
        size = f"{_MAX_PARSED_LENGTH >> 20} MiB"
        raise UserError(f"the {what} {path!r} has over {size} in different lines; check that it is the right file")
    index = 0
    for line in entries:
        index = lines.index(line, index)
        if text := line.partition("#")[0].strip():
            entries[line] = parse(text, f"{path} line {index + 1}")
    found = list(filter(None, map(entries.get, lines)))
    if not found:
        raise UserError(f"the {what} {path!r} names no host; it needs one on each line")
    return found


def cpus_here(hosts: Sequence[Host], environ: Mapping[str, str]) -> int | None:
    return hosts[own_position(hosts, environ) or 0].cpus
