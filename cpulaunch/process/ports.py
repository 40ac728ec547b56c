"""TCP ports that a job holds for its ranks."""

from __future__ import annotations

import contextlib
import errno
import socket
import sys
from collections.abc import Iterator

from cpulaunch.errors import UserError

_LINUX = sys.platform.startswith("linux")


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
        if not _LINUX:
            self.socket.close()  # BSD sockets do not share a port that way

    def __enter__(self) -> int:
        return self.port

    def __exit__(self, *_: object) -> None:
        self.socket.close()


def claim(port: int, rank: str = "") -> socket.socket:
    """Refuses a port that the user has given to another job, until that job's socket is closed.

    A reservation cannot, since it lets others bind. Nobody listens before a rank has imported torch, and by then
    both jobs' ranks would join one store. An abstract name is per network, as a port is, and dies with its holder.
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        if _LINUX:
            lock.bind(f"\0cpulaunch-port-{port}-{rank}"[:100])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            lock.close()
            raise _refused(port, "another job on this node has it") from None
    return lock


@contextlib.contextmanager
def master_port(wanted: int | None) -> Iterator[int]:
    """Holds the port for this job alone; a free one unless one is `wanted`."""
    with claim(wanted) if wanted else contextlib.nullcontext():
        try:
            reservation = Reservation(wanted or 0)
        except OSError as error:
            raise _refused(wanted or 0, str(error.strerror)) from None
        with reservation as port:
            yield port


def _refused(port: int, cause: str) -> UserError:
    return UserError(f"--master-port {port}: {cause}; choose another, or on one node leave it out to get a free port")
