"""Host names, and the bracket lists of Slurm and Flux: `n[01-03,7],gpu1`."""

from __future__ import annotations

import itertools
import math
import re

from cpulaunch.errors import UserError, shown

MAX_HOSTS = 100_000

# No leading dash and no shell syntax, since a name becomes an argument of ssh or of a scheduler's launcher.
_HOST = re.compile(r"(\w[\w.-]*@)?[\w:][\w.:%-]{0,252}", re.ASCII)
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def checked_host(name: str, source: str) -> str:
    if not _HOST.fullmatch(name):
        raise UserError(f"{source}: {shown(name)} is not a host name; use letters, digits, dots and dashes")
    return name


def same_host(one: str, other: str) -> bool:
    """Schedulers mix short and qualified names, so `n1` is `n1.cluster`; `n1.a` is not `n1.b`."""
    one, other = (name.rpartition("@")[2].lower() for name in (one, other))
    return one == other or one.startswith(other + ".") or other.startswith(one + ".")


def expand(text: str, source: str) -> list[str]:
    """The hosts of a list, in its order. `source` names the list in errors."""
    items = _ITEM.findall(text)
    if not items or _ITEM.sub("", text).replace(",", "").strip():
        raise UserError(f"{source}: {shown(text)} is not a host list such as n[01-03,07]")
    hosts: list[str] = []
    for item in items:
        parts = _BRACKETS.split(item)
        choices = [_numbers(part, source) if index % 2 else [part] for index, part in enumerate(parts)]
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise too_many_hosts(source)
        hosts += (checked_host("".join(pieces), source) for pieces in itertools.product(*choices))
    return hosts


def too_many_hosts(source: str) -> UserError:
    return UserError(f"{source} names more than {MAX_HOSTS:,} hosts, which is the limit")


def _numbers(spans: str, source: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        match = _SPAN.fullmatch(span.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"{source}: {shown(span)} is not a number or a rising range such as 01-03")
        first, last = int(match[1]), int(match[2] or match[1])
        if len(numbers) + last - first >= MAX_HOSTS:
            raise too_many_hosts(source)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers
