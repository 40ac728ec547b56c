"""What every scheduler provides: its allocation, its way to other nodes, its job script, and requeueing."""

from __future__ import annotations

import abc
import enum
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from cpulaunch.errors import UserError, shown
from cpulaunch.model import BatchJob, Host, OuterRank
from cpulaunch.process import commands
from cpulaunch.schedulers.hosts import own_position
from cpulaunch.schedulers.request import Request

RESTART_COUNT = "CPULAUNCH_RESTART_COUNT"
ARRAY_TASK = "CPULAUNCH_ARRAY_TASK"  # I/N in a task of `batch --array N`, with I from 1
UNFINISHED = 75  # EX_TEMPFAIL: not 0, so that `&&` and afterok wait for the real end
REQUEUE_STATUS = 99
# Where an agent finds the job's secret. Never among its arguments, which every user of the node can read.
STDIN, VARIABLE, FILE = "stdin", "variable", "file"

# An agent's command line, given its node rank (or a variable that tells nodes apart) and its secret's source.
AgentCommand = Callable[[str, str], list[str]]


class Start(NamedTuple):
    """One command that starts agents, and the node rank for each identity that they will give."""

    argv: list[str]
    nodes: Mapping[str, int]
    secret: str
    environ: Mapping[str, str]


class Stop(enum.Enum):
    """Why the scheduler is ending a job."""

    CANCELLED = enum.auto()
    CUT_SHORT = enum.auto()  # out of time or preempted, and nobody else will requeue it
    ITS_DECISION = enum.auto()  # it runs the job again by itself, or does not say why it ends it


class Handover(NamedTuple):
    """How the next run was arranged."""

    next_id: str
    status: int = UNFINISHED  # for this run to exit with
    ends_this_job: bool = False  # the scheduler will now kill what is left of it


class Scheduler(abc.ABC):
    """The class reads allocations, and writes and submits jobs. An instance is the job that this process runs in."""

    title: ClassVar[str]
    prefix: ClassVar[str]
    submit_command: ClassVar[tuple[str, ...]]  # reads the script from stdin
    job_id_pattern: ClassVar[str]
    requeue_lines: ClassVar[tuple[str, ...]] = ()  # shell, for a job script with --requeue
    warnings: ClassVar[tuple[str, ...]] = ("SIGUSR1",)  # what it sends ahead of the walltime
    kill_notices: ClassVar[tuple[str, ...]] = ()  # what it sends in place of TERM
    needs_our_exit: ClassVar[bool] = False  # it requeues on an exit status
    reserves_whole_nodes: ClassVar[bool] = True  # for a request without a count of CPUs
    exclusive_is_one_slot: ClassVar[bool] = False  # a job that holds whole nodes is told of one CPU on each
    array_variable: ClassVar[str | None] = None  # a task's index, where it has job arrays
    node_variables: ClassVar[tuple[str, ...]] = ()  # they describe one node, and do not travel to another
    shell_is_on_a_node: ClassVar[bool] = True  # the job's first program always runs on one of its nodes

    @classmethod
    def installed(cls, environ: Mapping[str, str]) -> bool:
        return bool(commands.which(cls.submit_command[0], environ))

    @classmethod
    def in_job(cls, environ: Mapping[str, str], named: bool) -> bool:
        """Asked only where one of its variables in the registry is set. `named` is for --scheduler."""
        return True

    @classmethod
    @abc.abstractmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob | None:
        """Without hosts, the job has this node alone."""

    @classmethod
    def on_this_node(cls, job: BatchJob, environ: Mapping[str, str]) -> BatchJob:
        """The allocation, with what only the node itself can find out."""
        return job

    @classmethod
    def has_this_host(cls, job: BatchJob, environ: Mapping[str, str]) -> bool:
        """By hostname alone, since an inherited SLURMD_NODENAME would vouch for its own job."""
        return own_position(job.hosts, {}) is not None

    @classmethod
    def is_nested(cls, job: BatchJob, environ: Mapping[str, str]) -> bool:
        """Whether this job runs inside that of another scheduler whose variables are set."""
        return False

    @classmethod
    def task_rank(cls, environ: Mapping[str, str]) -> OuterRank | None:
        """Where its own launcher started this process as a task."""
        return None

    @classmethod
    def array_task(cls, job_id: str, environ: Mapping[str, str]) -> tuple[str, int] | None:
        """In a job array: an id that all of its tasks share, and this one's index."""
        index = environ.get(cls.array_variable or "", "")
        return (re.sub(r"\[.*?\]", "", job_id), int(index)) if index.isdecimal() else None

    @classmethod
    def address_of(cls, node: str, environ: Mapping[str, str]) -> str | None:
        """For a node whose name does not resolve."""
        return None

    @classmethod
    @abc.abstractmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        """`hosts` are by node rank. The commands need not carry the directory, variables, signals or a status."""

    @classmethod
    @abc.abstractmethod
    def directives(cls, request: Request) -> list[str | None]:
        """Without the prefix. None stands for one that was not asked for."""

    @classmethod
    def submit(cls, script: bytes, environ: Mapping[str, str], *options: str, cwd: str | None = None) -> str:
        argv = (*cls.submit_command, *options)
        output = commands.run(argv, environ, stdin=script, cwd=cwd, timeout=commands.SUBMIT_SECONDS)
        found = re.findall(cls.job_id_pattern, output, re.MULTILINE)  # a site's banner may come first
        return str(found[-1]) if found else " ".join(output.split())

    def __init__(self, job_id: str, environ: Mapping[str, str], job_script: str | None = None) -> None:
        self.id = job_id
        self.environ = environ
        self.job_script = job_script

    @property
    def cluster(self) -> str:
        """Tells equal job ids apart where clusters share their homes."""
        return ""

    def restarts(self) -> int | None:
        """How often this job was started before, where the scheduler knows."""
        return None

    def obstacle(self) -> str | None:
        """Why `requeue` will fail, for the user to learn at the start and not a day later."""
        return None

    def why_stopped(self) -> Stop:
        return Stop.ITS_DECISION

    def preempted(self) -> bool:
        """Whether the job is on notice, which its first process may not have been told."""
        return False

    @abc.abstractmethod
    def time_left(self) -> float | None:
        """Seconds. None without a limit, or without an answer."""

    @abc.abstractmethod
    def requeue(self, restart_count: int) -> Handover:
        """Arrange one next run, which starts only after this one. Raises CommandFailed."""


def beside_qsub(program: str, environ: Mapping[str, str]) -> bool:
    """Three schedulers have a qsub, and Slurm has a look-alike. The programs in its folder tell them apart."""
    qsub = commands.which("qsub", environ)
    return bool(qsub and commands.which(program, {"PATH": os.path.dirname(qsub)}))


def for_shell(command: Sequence[str]) -> str:
    """With exec, so that no shell is left to die of a signal meant for the ranks."""
    return "exec " + shlex.join(command)


def given(template: str, value: object) -> str | None:
    return None if value is None else template.format(value)


def checked_name(name: str, pattern: str, rule: str) -> str:
    """A name that the scheduler would change or misread is refused."""
    if not re.fullmatch(pattern, name, re.ASCII):
        raise UserError(f"--name: {shown(name)} cannot be a job's name here; {rule}")
    return name


def clock_seconds(text: str) -> float | None:
    """From `[days-][[hours:]minutes:]seconds`; None from a word such as UNLIMITED."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(?:(\d+):)?(\d+):)?(\d+(?:\.\d*)?)", text.strip(), re.ASCII)
    if not found:
        return None
    return sum(float(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1)))
