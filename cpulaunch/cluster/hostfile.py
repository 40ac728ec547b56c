"""The file of --hostfile, in the spellings of Open MPI, MPICH, DeepSpeed and PBS."""

from __future__ import annotations

import re

from cpulaunch.errors import UserError, shown
from cpulaunch.schedulers.hosts import MAX_HOSTS, expand, read_node_file, too_many_hosts, whole_number
from cpulaunch.settings import MAX_RANKS


def read_hostfile(path: str) -> dict[str, int | None]:
    """Each host once, in order, with its slots where the file gives them."""
    spellings: dict[str, str] = {}
    hosts: dict[str, int | None] = {}
    mentions = 0  # by bracket lists, which a short file could repeat without end
    for names, slots, where in read_node_file(path, "host file", _read_line):
        expanded = expand(names, where) if names not in hosts else [names]
        mentions += len(expanded) - 1
        for name in expanded:
            host = spellings.setdefault(name.lower(), name)
            hosts[host] = ((hosts.get(host) or 0) + (slots or 0)) or None
            if (hosts[host] or 0) > MAX_RANKS:
                raise UserError(f"{where}: {host} has more than {MAX_RANKS} slots, which is the limit")
        if max(len(hosts), mentions) > MAX_HOSTS:
            raise too_many_hosts(path)
    return hosts


def _read_line(line: str, where: str) -> tuple[str, int | None, str]:
    names, *attributes = "=".join(part.strip() for part in line.split("=")).split()
    slots = None
    if names.count(":") == 1:  # more than one is an IPv6 address
        names, _, count = names.partition(":")
        slots = whole_number(count, f"{where}, slots")
    for attribute in attributes:
        key, _, value = attribute.lower().partition("=")
        if key == "slots":
            slots = whole_number(value, f"{where}, slots")
        elif not re.fullmatch("max[-_]slots", key):
            raise UserError(f"{where}: {shown(attribute)} is not understood; write one HOST or HOST slots=N a line")
    return names, slots, where
