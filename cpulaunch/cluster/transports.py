"""The commands that start an agent on other nodes: ssh, or the scheduler's own launcher.

None is trusted to carry the directory, the environment, signals or an exit status. The agent gets all of
those over its connection to the head, and needs only the head's address and the job's secret.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cpulaunch.errors import UserError, shown
from cpulaunch.model import Host
from cpulaunch.schedulers import pbs
from cpulaunch.settings import Settings

# Where an agent finds the secret. Never among its arguments, which every user of the node can read.
STDIN, VARIABLE, FILE = "stdin", "variable", "file"
SECRET_VARIABLE = "CPULAUNCH_AGENT_SECRET"

# srun would take these for options, and they describe the user's tasks, not one agent per node.
_SRUN_OPTIONS = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"),
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_HINT", "SLURM_LABELIO", "SLURM_EXACT"),
)

# The agent's command line, given its node rank (or a variable that tells nodes apart) and secret's source.
AgentCommand = Callable[[str, str], list[str]]


@dataclass(frozen=True)
class Start:
    """One command, and the node rank for each identity that its agents will give."""

    argv: list[str]
    nodes: Mapping[str, int]
    secret: str
    environ: Mapping[str, str]


@dataclass(frozen=True)
class Request:
    hosts: Mapping[int, Host]  # by node rank; without this machine
    agent: AgentCommand
    settings: Settings
    environ: Mapping[str, str]


def _ssh(request: Request) -> Iterator[Start]:
    try:
        program = shlex.split(request.settings.ssh)
    except ValueError as error:
        raise UserError(f"--ssh: {shown(request.settings.ssh)}: {error}; quote it as for a shell") from None
    # After the user's options, since ssh keeps the first value that it sees.
    options = ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={request.settings.node_timeout:.0f}"]
    for rank, host in request.hosts.items():
        command = _for_shell(request.agent(str(rank), STDIN))
        yield Start([*program, *options, host.name, command], {str(rank): rank}, STDIN, request.environ)


def _srun(request: Request) -> Iterator[Start]:
    """A step for each size of grant, so that every agent is bound to all of its node's CPUs."""
    environ = {name: value for name, value in request.environ.items() if not name.startswith(_SRUN_OPTIONS)}
    environ["SLURM_OVERLAP"] = "1"  # as a variable, because srun before 20.11 refuses the flag
    groups: dict[int | None, dict[str, int]] = {}
    for rank, host in request.hosts.items():
        groups.setdefault(host.cpus, {})[host.name] = rank
    for cpus, nodes in groups.items():
        options = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"]
        options += [f"--nodelist={','.join(nodes)}", *([f"--cpus-per-task={cpus}"] if cpus else [])]
        options += ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--job-name=cpulaunch"]
        argv = ["srun", *options, *request.agent("SLURMD_NODENAME", VARIABLE)]
        yield Start(argv, {f"SLURMD_NODENAME={name}": rank for name, rank in nodes.items()}, VARIABLE, environ)


def _torque(request: Request) -> Iterator[Start]:
    """-u reaches every node once. The head sends away the agents that it has no use for."""
    order = {name: number for number, name in enumerate(dict.fromkeys(pbs.node_file_hosts(request.environ)))}
    nodes = {f"PBS_NODENUM={order[host.name]}": rank for rank, host in request.hosts.items()}
    yield Start(["pbsdsh", "-u", *request.agent("PBS_NODENUM", FILE)], nodes, FILE, request.environ)


def _openpbs(request: Request) -> Iterator[Start]:
    """This pbsdsh has no -u, and counts the lines of the node file."""
    first_line: dict[str, int] = {}
    for number, name in enumerate(pbs.node_file_hosts(request.environ)):
        first_line.setdefault(name, number)
    for rank, host in request.hosts.items():
        argv = ["pbsdsh", "-n", str(first_line[host.name]), "--", *request.agent(str(rank), FILE)]
        yield Start(argv, {str(rank): rank}, FILE, request.environ)


def _blaunch(request: Request) -> Iterator[Start]:
    for rank, host in request.hosts.items():
        argv = ["blaunch", "-no-shell", host.name, *request.agent(str(rank), VARIABLE)]
        yield Start(argv, {str(rank): rank}, VARIABLE, request.environ)


def _qrsh(request: Request) -> Iterator[Start]:
    for rank, host in request.hosts.items():
        argv = ["qrsh", "-inherit", host.name, _for_shell(request.agent(str(rank), STDIN))]
        yield Start(argv, {str(rank): rank}, STDIN, request.environ)


def _flux(request: Request) -> Iterator[Start]:
    """Flux numbers tasks in the order of its host list, which is the order of the node ranks."""
    count, names = len(request.hosts), ",".join(host.name for host in request.hosts.values())
    options = [f"--nodes={count}", f"--ntasks={count}", "--exclusive", f"--requires=host:{names}"]
    options += ["-o", "exit-timeout=none"]
    nodes = {f"FLUX_TASK_RANK={task}": rank for task, rank in enumerate(request.hosts)}
    argv = ["flux", "run", *options, *request.agent("FLUX_TASK_RANK", VARIABLE)]
    yield Start(argv, nodes, VARIABLE, request.environ)


def _for_shell(command: Sequence[str]) -> str:
    """With exec, so that no shell is left to die of a signal meant for the ranks."""
    return "exec " + shlex.join(command)


TRANSPORTS: dict[str, Callable[[Request], Iterator[Start]]] = {
    "ssh": _ssh,
    "slurm": _srun,
    "torque": _torque,
    "openpbs": _openpbs,
    "lsf": _blaunch,
    "gridengine": _qrsh,
    "flux": _flux,
}
