"""This machine's addresses, and which of them reaches another machine."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from collections.abc import Mapping

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    return [(family, str(address[0])) for family, _, _, _, address in found]


def source_address(host: str) -> str | None:
    """The address that packets to `host` would come from. Connecting a UDP socket sends nothing."""
    for family, address in resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    return None


def is_own_address(host: str) -> bool:
    return any(is_loopback(address) or source_address(address) == address for _, address in resolve(host))


def interfaces_by_address() -> dict[str, str]:
    import psutil  # not at the top: the user's Python loads this module, and may lack it

    families = (socket.AF_INET, socket.AF_INET6)
    found = [(entry, name) for name, entries in psutil.net_if_addrs().items() for entry in entries]
    # Link-local IPv6 addresses carry a % and mean nothing to another machine.
    return {e.address: name for family in families for e, name in found if e.family == family and "%" not in e.address}


def outward_addresses() -> list[str]:
    return [address for address in interfaces_by_address() if not is_loopback(address)]


def interface_variables(address: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    """Points gloo at the interface with `address`. Left alone it uses whatever the hostname resolves to."""
    address = address and source_address(address)
    name = interfaces_by_address().get(address) if address else None
    return {variable: name for variable in INTERFACE_VARIABLES if name and not environ.get(variable)}
