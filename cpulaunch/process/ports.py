"""TCP ports that a job holds for its ranks."""

from __future__ import annotations

import socket
import sys


def any_address_socket() -> socket.socket:
    """An unbound TCP socket that will take IPv4 and, where the machine has it, IPv6."""
    if not socket.has_dualstack_ipv6():
        return socket.socket()
    channel = socket.socket(socket.AF_INET6)
    channel.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return channel


class Reservation:
    """Holds a port, bound but not listening.

    The kernel then picks it for no other socket, yet torch's store, which asks for it by number and with
    SO_REUSEADDR, may listen on it.
    """

    def __init__(self, wanted: int = 0, *, or_any: bool = False) -> None:
        """Raises OSError if `wanted` is taken; with `or_any`, holds a free port instead."""
        self.socket = any_address_socket()
        # Without the option, binding also fails on a port that another job holds, or has only just left.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not or_any)
        try:
            self.socket.bind(("", wanted))
        except OSError:
            if not or_any:
                self.socket.close()
                raise
            self.socket.bind(("", 0))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port: int = self.socket.getsockname()[1]
        if not sys.platform.startswith("linux"):
            self.socket.close()  # BSD sockets do not share a port that way

    def __enter__(self) -> int:
        return self.port

    def __exit__(self, *_: object) -> None:
        self.socket.close()
