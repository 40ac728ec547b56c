"""The launcher on each node of a fan-out: it calls the head, and runs the node as told."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cpulaunch.cluster import messages, shared_files
from cpulaunch.cluster.link import SECRET_VARIABLE, TICK_SECONDS, Clock, Link, send_heartbeats
from cpulaunch.cluster.messages import JobEnded, Rendezvous
from cpulaunch.console import fill_closed_streams, say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.launch.supervisor import Supervisor, supervise
from cpulaunch.model import Target
from cpulaunch.process import signals
from cpulaunch.process.ports import Reservation
from cpulaunch.schedulers.base import STDIN, VARIABLE
from cpulaunch.schedulers.registry import present
from cpulaunch.settings import Settings

_CONNECT_SECONDS = 5.0
_HANG_UP_SECONDS = 2.0
# These describe a node or a login, so each node keeps its own.
_NODE_VARIABLES = (
    *("HOSTNAME", "HOST", "DISPLAY", "KRB5CCNAME", "XDG_RUNTIME_DIR"),
    *("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
)
# Schedulers make these per node. The head's value stays wherever it exists.
_TEMPORARY_FOLDERS = ("TMPDIR", "TMP", "TEMP")


class NodeWork(Protocol):
    """What an agent runs: a Node with its ranks, or a sweep's worker."""

    def signal(self, number: int) -> None: ...
    def kill(self) -> None: ...
    def end(self, result: JobEnded) -> None: ...


NodeFactory = Callable[[Supervisor, Job, Rendezvous, Callable[[str], None], Callable[[JobEnded], None]], NodeWork]


@dataclass(frozen=True)
class Assignment:
    """What the head sends to each agent. Settings, not a plan: each node plans for its own sockets."""

    settings: Settings
    target: Target | None
    environ: Mapping[str, str]
    extra_env: Mapping[str, str]
    directory: str
    umask: int
    rendezvous: Rendezvous
    node: NodeFactory

    def job_here(self) -> Job:
        try:
            os.chdir(self.directory)
        except OSError as error:
            text = f"cannot enter {self.directory!r}: {error.strerror}; start from a folder that all nodes have"
            raise UserError(text) from None
        os.umask(self.umask)
        absent = {name for name in _TEMPORARY_FOLDERS if not os.path.isdir(self.environ.get(name, ""))}
        local = absent.union(_NODE_VARIABLES, *(scheduler.node_variables for scheduler in present(self.environ)))
        environ = {name: value for name, value in self.environ.items() if name not in local}
        environ.update({name: value for name, value in os.environ.items() if name in local})
        return prepare(self.settings, self.target, environ).with_env(self.extra_env)


class Agent:
    """One node's end of the link to the head. On the head's own node it shares the head's supervisor."""

    def __init__(
        self,
        supervisor: Supervisor,
        head: Link,
        identity: str,
        timeout: float,
        make_job: Callable[[Assignment], Job],
        on_end: Callable[[JobEnded], None],
    ) -> None:
        self._supervisor, self._head, self._timeout = supervisor, head, timeout
        self._make_job, self._on_end = make_job, on_end
        self._clock, self._heard = Clock(), 0.0
        self._master_port = Reservation()
        self._has_ended = False
        self.node: NodeWork | None = None
        head.send(messages.Hello(identity, self._master_port.port))
        head.listen(partial(supervisor.post, self._take))
        send_heartbeats([head])
        supervisor.call_every(TICK_SECONDS, self._check_head)

    def _take(self, message: object) -> None:
        self._heard = self._clock.now()
        if isinstance(message, Assignment):
            self._begin(message)
        elif isinstance(message, JobEnded):
            self._end(message)
        elif isinstance(message, messages.Signal) and self.node:
            self.node.signal(message.number)
        elif isinstance(message, messages.Closed):
            if self.node:
                self.node.kill()  # as on one node, when the launcher is killed
            self._end(JobEnded(1))

    def _begin(self, assignment: Assignment) -> None:
        try:
            job = self._make_job(assignment)
            self.node = assignment.node(self._supervisor, job, assignment.rendezvous, self._tell_head, self._on_end)
        except UserError as error:
            self._end(JobEnded(error.status, f"on {assignment.rendezvous.name}, {error}"))
            return
        for note in job.plan.notes:
            if note.warning and not job.settings.quiet:
                self._tell_head(note.text)

    def _tell_head(self, text: str) -> None:
        self._head.send(messages.Notice(text))  # which prints what several nodes say only once

    def _check_head(self) -> None:
        if self._clock.now() - self._heard > self._timeout:
            self._end(JobEnded(1, f"{socket.gethostname()} lost the first launcher"))

    def _end(self, result: JobEnded) -> None:
        if self.node:
            self.node.end(result)
        elif not self._has_ended:
            self._has_ended = True
            self._on_end(result)


def main(arguments: list[str]) -> int:
    identity, secret_source, timeout, port, *addresses = arguments
    fill_closed_streams()
    signals.survive(signals.STOP_OR_WARNING)  # the command that started us ignores them, and the ranks must not
    if not identity.isdecimal():
        identity = f"{identity}={os.environ.get(identity)}"

    def run(supervisor: Supervisor) -> int:
        try:
            head = _call_head(addresses, int(port), _secret(secret_source, float(timeout)))
        except UserError as error:
            say(f"on {socket.gethostname()}, {error}")
            return 1
        results: list[JobEnded] = []
        agent = Agent(supervisor, head, identity, float(timeout), Assignment.job_here, results.append)

        def on_signal(number: int) -> None:
            if number in signals.STOP_OR_WARNING:
                head.send(messages.Signal(number))  # it comes back, once, for every node
            elif agent.node:
                agent.node.signal(number)

        supervisor.signal_job = on_signal
        supervisor.run_until(lambda: results)
        supervisor.flush()
        head.send(results[0])
        head.wait_for_hang_up(_HANG_UP_SECONDS)
        return 0  # the head has the status, and a launcher that saw a failure might kill the other agents

    return supervise(run)


def _secret(source: str, patience: float) -> str:
    if source == STDIN:
        secret: str | None = sys.stdin.readline()
    elif source == VARIABLE:
        secret = os.environ.pop(SECRET_VARIABLE, None)
    else:
        secret = shared_files.read(source, patience)
    if not secret:
        raise UserError(f"the job's secret did not arrive ({source}); nodes must share a home, or use --hostfile")
    return secret.strip()


def _call_head(addresses: list[str], port: int, secret: str) -> Link:
    over_ssh = os.environ.get("SSH_CONNECTION", "").split()[:1]
    # The way that ssh came is known to work, unless it came through a jump host or from an earlier login.
    ordered = [*(address for address in over_ssh if address in addresses[:-1]), *addresses]
    for address in dict.fromkeys(ordered):
        with contextlib.suppress(OSError):
            link = Link(socket.create_connection((address, port), _CONNECT_SECONDS))
            if link.authenticate(secret, listening=False):
                return link
            link.close()
    raise UserError(f"cannot reach the first launcher on port {port} of {', '.join(addresses)}; check the firewall")
