"""Starts the agents on other nodes with ssh or the scheduler's own launcher, and admits them when they call back.

No such command is trusted to carry the directory, the environment, signals or an exit status. The agent gets
all of those over its connection to the head, and needs only the head's address and the job's secret.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from cpulaunch.cluster import network, shared_files
from cpulaunch.cluster.link import ENTRY, SECRET_VARIABLE, Link
from cpulaunch.errors import UserError, shown
from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import Child, Supervisor
from cpulaunch.model import LOOPBACK, Host
from cpulaunch.process import signals
from cpulaunch.process.child import Command, allow_children
from cpulaunch.process.commands import which
from cpulaunch.process.output import Stream
from cpulaunch.process.ports import any_address_socket
from cpulaunch.schedulers.base import FILE, STDIN, VARIABLE, AgentCommand, Start, for_shell
from cpulaunch.schedulers.registry import named

_EXIT_SECONDS = 5.0
# What a Python from a module or a conda environment may need in order to start at all.
_PYTHON_NEEDS = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


class RemoteAgents:
    def __init__(self, supervisor: Supervisor, job: Job, own_names: list[str]) -> None:
        """`own_names` are the job's for this machine. They lie on the network that the nodes should use."""
        self._supervisor, self._job = supervisor, job
        self._secret = secrets.token_hex(32)
        self._secret_file: str | None = None
        self._listener = any_address_socket()
        self._listener.bind(("", 0))
        self._listener.listen(socket.SOMAXCONN)
        self._addresses = list(dict.fromkeys([*own_names, *network.outward_addresses(), LOOPBACK]))
        self._commands: list[tuple[Start, Child]] = []

    def start(self, hosts: Mapping[int, Host], on_call: Callable[[Link], None]) -> dict[str, int]:
        """Returns the node rank for each identity that an agent will give. Other threads call `on_call`."""
        starts = remote_starts(self._job, hosts, self._agent_command)
        allow_children(len(hosts))
        self._commands = [(start, self._run(start)) for start in starts]
        threading.Thread(target=self._admit_all, args=(on_call,), daemon=True).start()
        return {identity: rank for start in starts for identity, rank in start.nodes.items()}

    def ended(self) -> Iterator[tuple[int, str]]:
        """(node rank, what happened) for the nodes whose command has ended."""
        for start, child in self._commands:
            if child.code is not None:
                status = f"{os.path.basename(start.argv[0])} ended with status {signals.shell_status(child.code)}"
                text = ": ".join([status, *child.streams[1].last_lines()[-1:]])
                yield from ((rank, text) for rank in start.nodes.values())

    def forget_secret(self) -> None:
        if self._secret_file:
            shared_files.remove(self._secret_file)

    def close(self, finished: set[int]) -> None:
        """Waits for the last output of the nodes that have `finished`, and for nothing of the others."""
        self.forget_secret()
        supervisor = self._supervisor
        awaited = [child for start, child in self._commands if finished.intersection(start.nodes.values())]
        while not supervisor.run_until(lambda: all(child.code is not None for child in awaited), _EXIT_SECONDS):
            if supervisor.stopping or supervisor.output.is_quiet_for(_EXIT_SECONDS / 2):
                break
        for _, child in self._commands:
            supervisor.kill(child)
        supervisor.output.drain({stream for _, child in self._commands for stream in child.streams}, close=True)

    def _agent_command(self, identity: str, secret_source: str) -> list[str]:
        needs = [f"{name}={self._job.environ[name]}" for name in _PYTHON_NEEDS if name in self._job.environ]
        source = self._write_secret() if secret_source == FILE else secret_source
        port, timeout = self._listener.getsockname()[1], self._job.settings.node_timeout
        arguments = [identity, source, str(timeout), str(port), *self._addresses]
        return ["/usr/bin/env", *needs, sys.executable, ENTRY, "agent", *arguments]

    def _write_secret(self) -> str:
        if not self._secret_file:
            try:
                path = os.path.join(shared_files.folder(self._job.environ), f"secret-{secrets.token_hex(8)}")
                shared_files.write(path, self._secret)
            except OSError as error:
                raise UserError(f"pbsdsh needs a shared, writable HOME: {error}; set one, or use --hostfile") from None
            self._secret_file = path
        return self._secret_file

    def _run(self, start: Start) -> Child:
        variables = {SECRET_VARIABLE: self._secret} if start.secret == VARIABLE else {}
        reader, writer = os.pipe()
        with open(writer, "w") as stdin:
            stdin.write(f"{self._secret}\n" if start.secret == STDIN else "")
        output = self._supervisor.output
        streams = (reader, Stream(output.stdout, remote=True), Stream(output.stderr, remote=True))
        run = partial(_execute_ignoring_signals, start.argv, {**start.environ, **variables})
        try:
            return self._supervisor.start(Command(start.argv[0], run, streams, blocks_signals=True))
        finally:
            os.close(reader)

    def _admit_all(self, on_call: Callable[[Link], None]) -> None:
        def admit(link: Link) -> None:
            if link.authenticate(self._secret, listening=True):
                on_call(link)
            else:
                link.close()

        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=admit, args=(Link(self._listener.accept()[0]),), daemon=True).start()


def _execute_ignoring_signals(argv: list[str], environ: Mapping[str, str]) -> None:
    """Schedulers signal every process of a job, and ssh or qrsh would take the other node's output with it."""
    for number in signals.STOP_OR_WARNING:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    execute(argv, environ)


def remote_starts(job: Job, hosts: Mapping[int, Host], agent: AgentCommand) -> list[Start]:
    """`hosts` are by node rank, without this machine."""
    batch = None if job.settings.hostfile else job.situation.batch
    starts = list(named(batch.scheduler).remote_starts(hosts, agent, job.environ) if batch else _ssh(job, hosts, agent))
    if starts and not which(starts[0].argv[0], job.environ):
        fix = "add it to PATH, or use --hostfile" if batch else "install it, or name it with --ssh"
        raise UserError(f"{starts[0].argv[0]} starts the other nodes, and is not on PATH; {fix}")
    return starts


def _ssh(job: Job, hosts: Mapping[int, Host], agent: AgentCommand) -> Iterator[Start]:
    try:
        program = shlex.split(job.settings.ssh)
    except ValueError as error:
        raise UserError(f"--ssh: {shown(job.settings.ssh)}: {error}; quote it as for a shell") from None
    # After the user's options, since ssh keeps the first value that it sees.
    options = ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={job.settings.node_timeout:.0f}"]
    for rank, host in hosts.items():
        command = for_shell(agent(str(rank), STDIN))
        yield Start([*program, *options, host.name, command], {str(rank): rank}, STDIN, job.environ)
