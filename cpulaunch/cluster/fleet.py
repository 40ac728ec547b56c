"""Starts the agents of a fan-out, lets them in, and clears away the commands that started them."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from cpulaunch.cluster import cards, network, transports
from cpulaunch.cluster.layout import Site
from cpulaunch.cluster.link import ENTRY, Inbox, Link
from cpulaunch.cluster.relay import Relay
from cpulaunch.cluster.transports import Start
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.launch.keeper import allow_files
from cpulaunch.schedulers.hosts import own_name, own_position, same_host
from cpulaunch.schedulers.registry import named

EXIT_SECONDS = 5.0
# What a Python from a module or a conda environment may need in order to start at all.
_PYTHON_NEEDS = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")
# Schedulers signal every process of a job, and ssh or qrsh would take the other node's output with it.
_SHIELD = ["/bin/sh", "-c", 'trap "" TERM INT HUP USR1 USR2; exec "$@"', "sh"]


def own_site(job: Job, sites: Sequence[Site]) -> int | None:
    """The node rank of this machine, if it is among the sites."""
    batch = job.situation.batch
    if batch and not job.settings.hostfile and named(batch.scheduler).shell_is_on_a_node:
        return 0
    position = own_position([site.host for site in sites], job.environ)
    if position is None and job.settings.hostfile:
        names = (site.host.name.rpartition("@")[2] for site in sites)
        position = next((rank for rank, name in enumerate(names) if network.is_own_address(name)), None)
    return position


class Fleet:
    def __init__(self, job: Job, sites: Sequence[Site], inbox: Inbox) -> None:
        self._job, self._sites, self._inbox = job, sites, inbox
        self._secret = secrets.token_hex(32)
        self._secret_file: str | None = None
        self._listener = network.any_address_socket()
        self._listener.bind(("", 0))
        self._listener.listen(socket.SOMAXCONN)
        self._addresses = self._head_addresses()
        self._running: list[tuple[Start, subprocess.Popen[bytes]]] = []
        self._relay = Relay([])
        self.own_rank = own_site(job, sites)
        self.ranks: dict[str, int] = {}  # by the identity that an agent gives

    def start(self) -> None:
        starts = self._remote_starts()
        threading.Thread(target=self._admit_all, daemon=True).start()
        if self.own_rank is not None:
            identity = str(self.own_rank)
            argv = self._agent(identity, transports.VARIABLE, [network.LOOPBACK])
            self._spawn(Start(argv, {identity: self.own_rank}, transports.VARIABLE, self._job.environ), local=True)
        allow_files(4 * len(self._sites) + 256)
        for start in starts:
            self._spawn(start, local=False)
        self._relay = Relay([process for _, process in self._running])
        self._relay.start()

    def ended(self) -> Iterator[tuple[int, str]]:
        """(node rank, what happened) for the nodes whose command has ended."""
        for start, process in self._running:
            if process.poll() is not None:
                program = os.path.basename(start.argv[0])
                for rank in start.nodes.values():
                    words = self._relay.last_error.get(process.pid)
                    yield (
                        rank,
                        f"{program} ended with status {process.returncode}" + (f": {words}" if words else ""),
                    )

    def forget_secret(self) -> None:
        if self._secret_file:
            cards.remove(self._secret_file)

    def close(self, finished: set[int]) -> None:
        """Waits for the last output of the nodes that have `finished`, and for nothing of the others."""
        self.forget_secret()
        self._relay.drain()
        deadline = time.monotonic() + EXIT_SECONDS
        for start, process in self._running:
            if finished.intersection(start.nodes.values()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self._relay.drain()

    def _remote_starts(self) -> list[Start]:
        job = self._job
        hosts = {rank: site.host for rank, site in enumerate(self._sites) if rank != self.own_rank}
        return transports.remote_starts(job, hosts, self._remote_agent)

    def _remote_agent(self, identity: str, secret_source: str) -> list[str]:
        needs = [f"{name}={self._job.environ[name]}" for name in _PYTHON_NEEDS if name in self._job.environ]
        source = self._write_secret() if secret_source == transports.FILE else secret_source
        return ["/usr/bin/env", *needs, *self._agent(identity, source, self._addresses)]

    def _agent(self, identity: str, secret_source: str, addresses: list[str]) -> list[str]:
        port, timeout = self._listener.getsockname()[1], self._job.settings.node_timeout
        return [sys.executable, ENTRY, "agent", identity, secret_source, str(timeout), str(port), *addresses]

    def _head_addresses(self) -> list[str]:
        """The job's name for this machine first: it lies on the network that the nodes should use."""
        name = own_name(self._job.environ)
        listed = [site.host.name.rpartition("@")[2] for site in self._sites if same_host(site.host.name, name)]
        return list(dict.fromkeys([*listed, *network.outward_addresses(), network.LOOPBACK]))

    def _write_secret(self) -> str:
        if not self._secret_file:
            try:
                path = os.path.join(cards.folder(self._job.environ), f"secret-{secrets.token_hex(8)}")
                cards.write(path, self._secret)
            except OSError as error:
                raise UserError(f"pbsdsh needs a shared, writable HOME: {error}; set one, or use --hostfile") from None
            self._secret_file = path
        return self._secret_file

    def _spawn(self, start: Start, *, local: bool) -> None:
        self.ranks.update(start.nodes)
        environ = dict(start.environ)
        if start.secret == transports.VARIABLE:
            environ[transports.SECRET_VARIABLE] = self._secret
        # A full pipe would mix two writers' lines, so there the relay writes for this node too.
        stdout, stderr = (subprocess.PIPE if not local or _is_pipe(stream) else None for stream in (1, 2))
        process = subprocess.Popen(
            start.argv if local else [*_SHIELD, *start.argv],
            env=environ,
            stdin=None if local else subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self._running.append((start, process))
        if process.stdin:
            with contextlib.suppress(OSError), process.stdin as stdin:
                stdin.write(f"{self._secret}\n".encode() if start.secret == transports.STDIN else b"")

    def _admit_all(self) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=self._admit, args=(Link(self._listener.accept()[0]),), daemon=True).start()

    def _admit(self, link: Link) -> None:
        if link.authenticate(self._secret, listening=True):
            link.pump(self._inbox)
        else:
            link.close()


def _is_pipe(descriptor: int) -> bool:
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
