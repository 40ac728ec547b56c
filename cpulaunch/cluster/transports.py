"""The commands that start an agent on other nodes: ssh, or the scheduler's own launcher.

None is trusted to carry the directory, the environment, signals or an exit status. The agent gets all of
those over its connection to the head, and needs only the head's address and the job's secret.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from cpulaunch.errors import UserError, shown
from cpulaunch.launch.job import Job
from cpulaunch.model import Host
from cpulaunch.process.commands import which
from cpulaunch.schedulers.base import FILE, STDIN, VARIABLE, AgentCommand, Start, for_shell
from cpulaunch.schedulers.registry import named

__all__ = ["FILE", "SECRET_VARIABLE", "STDIN", "VARIABLE", "Start", "remote_starts"]

SECRET_VARIABLE = "CPULAUNCH_AGENT_SECRET"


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
