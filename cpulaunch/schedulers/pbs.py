"""Torque and OpenPBS (PBS Pro). They let only operators rerun a job, so each run submits the next one."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from cpulaunch.errors import UserError
from cpulaunch.formatting import clock, counted
from cpulaunch.model import BatchJob, Host, Note
from cpulaunch.process import commands
from cpulaunch.schedulers.base import (
    FILE,
    RESTART_COUNT,
    AgentCommand,
    Handover,
    Scheduler,
    Start,
    beside_qsub,
    checked_name,
    clock_seconds,
    given,
)
from cpulaunch.schedulers.hosts import checked_host, count_in, cpus_here, merge_slots, own_name, read_node_file
from cpulaunch.schedulers.request import Request

CPUSET_PATH = "/proc/self/cpuset"
_TORQUE_VARIABLES = ("PBS_NUM_PPN", "PBS_NUM_NODES", "PBS_NP", "PBS_VNODENUM")
_COPIED_ATTRIBUTES = {"Job_Name": "-N", "Account_Name": "-A", "Join_Path": "-j"}


def parse_attributes(text: str) -> dict[str, str]:
    """From `qstat -f`, which folds long values onto lines that start with a tab."""
    unfolded = text.replace("\r\n", "\n").replace("\n\t", "")
    return dict(re.findall(r"^ +([\w.]+) = (.*)$", unfolded, re.MULTILINE))


class _Pbs(Scheduler):
    prefix = "#PBS"
    submit_command = ("qsub",)
    job_id_pattern = r"^(\d+\S*)\s*$"
    requeue_lines = ('export CPULAUNCH_JOB_SCRIPT="${BASH_SOURCE[0]}"',)
    node_variables = ("PBS_NODENUM", "PBS_VNODENUM", "PBS_TASKNUM", "PBS_MOMPORT")
    exclusive_is_one_slot = True
    name_rule: ClassVar[tuple[str, str]]

    @classmethod
    def installed(cls, environ: Mapping[str, str]) -> bool:
        return beside_qsub("qmgr", environ) and not beside_qsub("qconf", environ)

    @classmethod
    def has_this_host(cls, job: BatchJob, environ: Mapping[str, str]) -> bool:
        return super().has_this_host(job, environ) and bool(node_file_hosts(environ))

    @classmethod
    def _common_directives(cls, request: Request, *resources: str | None) -> list[str | None]:
        if request.array and request.requeue:
            raise UserError(
                f"{cls.title} cannot chain the tasks of an array; drop --requeue, and submit again to go on"
            )
        return [
            f"-N {checked_name(request.name, *cls.name_rule)}",
            "-S /bin/bash",
            "-j oe",
            *resources,
            given("-l walltime={}", request.walltime and clock(request.walltime)),
            given("-q {}", request.queue),
            given("-A {}", request.account),
        ]

    def _attributes(self) -> dict[str, str]:
        return parse_attributes(commands.ask(["qstat", "-f", self.id], self.environ))

    @cached_property
    def _submitted(self) -> dict[str, str]:
        """Kept from the start, so that a busy server at the end costs nothing."""
        return self._attributes()

    def time_left(self) -> float | None:
        attributes = self._attributes()
        limit = clock_seconds(attributes.get("Resource_List.walltime") or self.environ.get("PBS_WALLTIME", ""))
        if limit is None:
            return None
        # The server's figure lags by a minute or two. The node file was written as the job began.
        used = clock_seconds(attributes.get("resources_used.walltime", "")) or 0
        with contextlib.suppress(OSError):
            used = max(used, time.time() - os.path.getmtime(self.environ.get("PBS_NODEFILE", "")))
        return limit - used

    @cached_property
    def _script(self) -> bytes | None:
        import psutil

        home = os.path.dirname(os.path.dirname(self.environ.get("PBS_NODEFILE", "")))
        paths = [self.job_script, os.path.join(home, "mom_priv", "jobs", f"{self.id}.SC")]
        with contextlib.suppress(psutil.Error):
            for parent in psutil.Process().parents():
                paths += [word for word in parent.cmdline() if word.endswith(".SC")]
        for path in filter(None, paths):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                return file.read()
        return None

    def obstacle(self) -> str | None:
        if "[" in self.id:
            return "one task of an array cannot be chained; submit each as a job of its own"
        if self._script is None:
            return "its script was not found; name it with --job-script FILE"
        if not commands.which("qsub", self.environ):
            return "qsub is not on PATH on this node; add its folder in the job script"
        if not self._submitted and not self.job_script:
            return "qstat does not tell what it asked for; use #PBS lines, and add --job-script FILE"
        return None

    def _is_requested(self, resource: str, resources: dict[str, str]) -> bool:
        """Whether to ask for it again. The server derives some, and refuses them beside their source."""
        return resource not in ("nodect", "neednodes")

    def _options(self) -> list[str]:
        """What was on qsub's command line is not in the script."""
        submitted = self._submitted
        prefix = "Resource_List."
        resources = {key[len(prefix) :]: value for key, value in submitted.items() if key.startswith(prefix)}
        options = []
        for name, value in resources.items():
            options += ["-l", f"{name}={value}"] if self._is_requested(name, resources) else []
        for key, flag in _COPIED_ATTRIBUTES.items():
            options += [flag, submitted[key]] if key in submitted else []
        # The queue that it runs in may take jobs only from the routing queue that it was sent to.
        queue = self.environ.get("PBS_O_QUEUE") or submitted.get("queue")
        listed = re.findall(r"(?:^|,)([A-Za-z_]\w*)=", submitted.get("Variable_List", ""))
        names = {name for name in listed if name in self.environ and not name.startswith("PBS_")}
        # Names alone: qsub takes the values from its environment, so that none needs quoting.
        return [*options, *(["-q", queue] if queue else []), "-v", ",".join(sorted({*names, RESTART_COUNT}))]

    def requeue(self, restart_count: int) -> Handover:
        self._submitted = self._submitted or self._attributes()
        obstacle = self.obstacle()
        if obstacle or self._script is None:
            raise commands.CommandFailed(obstacle)
        environ = {**self.environ, RESTART_COUNT: str(restart_count)}
        options = [*self._options(), "-W", f"depend=afterany:{self.id}"]
        return Handover(self.submit(self._script, environ, *options, cwd=self.environ.get("PBS_O_WORKDIR")))


class Torque(_Pbs):
    title = "Torque"
    array_variable = "PBS_ARRAYID"
    name_rule = (r"[A-Za-z][\w.+=@%:-]{0,235}", "start with a letter, and use letters, digits and _.+=@%:-")

    @classmethod
    def installed(cls, environ: Mapping[str, str]) -> bool:
        return super().installed(environ) and not OpenPbs.installed(environ)

    @classmethod
    def in_job(cls, environ: Mapping[str, str], named: bool) -> bool:
        return named or is_torque(environ)

    @classmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob:
        hosts = merge_slots(Counter(node_file_hosts(environ)).items(), "PBS_NODEFILE")
        hosts = hosts or (Host(own_name(environ), count_in(environ, "PBS_NUM_PPN")),)
        return BatchJob("torque", environ["PBS_JOBID"], hosts, cpus_here(hosts, environ))

    @classmethod
    def on_this_node(cls, job: BatchJob, environ: Mapping[str, str]) -> BatchJob:
        """Torque counts slots, and some sites hand out a node of 56 cores as two of them."""
        if job.cpus is None or job.cpus >= (os.cpu_count() or 1):
            return job
        slots = counted(job.cpus, "slot")
        if _has_cpuset(job.job_id):
            note = Note("torque-cpuset", f"Torque grants {slots} and a cpuset: using the cpuset")
        elif holds_every_slot(commands.ask(["pbsnodes", job.hosts[0].name], environ), job.job_id):
            note = Note(
                "torque-whole-node", f"pbsnodes shows that this job's {slots} are the whole node: using all of it"
            )
        else:
            text = f"keeping to the {slots} that Torque granted; if the node is yours alone, add --whole-node"
            return replace(job, notes=(*job.notes, Note("torque-slots", text, warning=True)))
        return replace(job, cpus=None, notes=(*job.notes, note))

    @classmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        """-u reaches every node once. The head sends away the agents that it has no use for."""
        order = {name: number for number, name in enumerate(dict.fromkeys(node_file_hosts(environ)))}
        nodes = {f"PBS_NODENUM={order[host.name]}": rank for rank, host in hosts.items()}
        yield Start(["pbsdsh", "-u", *agent("PBS_NODENUM", FILE)], nodes, FILE, environ)

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        return cls._common_directives(
            request,
            f"-l nodes={request.nodes}" + (given(":ppn={}", request.cpus_per_node) or ""),
            None if request.cpus_per_node else "-n",
            given("-l mem={}", request.memory("gb", "mb")),
            given("-t 1-{}", request.array),
        )

    def _options(self) -> list[str]:
        exclusive = self._submitted.get("node_exclusive") == "True"
        return [*super()._options(), *(["-n"] if exclusive else [])]


class OpenPbs(_Pbs):
    title = "OpenPBS"
    array_variable = "PBS_ARRAY_INDEX"
    name_rule = (r"\w[\w.+-]{0,235}", "use letters, digits and _.+-")

    @classmethod
    def installed(cls, environ: Mapping[str, str]) -> bool:
        return super().installed(environ) and "pbs_version" in commands.ask(["qsub", "--version"], environ)

    @classmethod
    def in_job(cls, environ: Mapping[str, str], named: bool) -> bool:
        return named or not is_torque(environ)

    @classmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob:
        """The node file has a line per MPI process or chunk, and NCPUS tells only of the first."""
        job_id, lines, ncpus = environ["PBS_JOBID"], node_file_hosts(environ), count_in(environ, "NCPUS")
        listed = merge_slots(Counter(lines).items(), "PBS_NODEFILE")
        exact = _exec_hosts(commands.ask(["qstat", "-f", job_id], environ)) if len(lines) > 1 else {}
        hosts = tuple(
            Host(name, exact.get(name.partition(".")[0].lower()) or max(count or 1, ncpus or 1))
            for name, count in listed
        )
        hosts = hosts or (Host(own_name(environ), ncpus),)
        threads_are_theirs = ncpus is not None and environ.get("OMP_NUM_THREADS") == environ["NCPUS"]
        own_variables = frozenset({"OMP_NUM_THREADS"} if threads_are_theirs else ())
        return BatchJob("openpbs", job_id, hosts, cpus_here(hosts, environ), own_variables)

    @classmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        """This pbsdsh has no -u, and counts the lines of the node file."""
        first_line: dict[str, int] = {}
        for number, name in enumerate(node_file_hosts(environ)):
            first_line.setdefault(name, number)
        for rank, host in hosts.items():
            argv = ["pbsdsh", "-n", str(first_line[host.name]), "--", *agent(str(rank), FILE)]
            yield Start(argv, {str(rank): rank}, FILE, environ)

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        chunk = [
            str(request.nodes),
            given("ncpus={}", request.cpus_per_node),
            given("mem={}", request.memory("gb", "mb")),
        ]
        return cls._common_directives(
            request,
            "-l select=" + ":".join(filter(None, chunk)),
            "-l place=scatter" + ("" if request.cpus_per_node else ":excl"),
            *([f"-J 1-{request.array}", "-r y"] if request.array else []),  # it takes only rerunnable arrays
        )

    def _is_requested(self, resource: str, resources: dict[str, str]) -> bool:
        if "nodes" in resources:  # the old syntax, from which it made select and place
            return resource not in ("nodect", "select", "place", "ncpus", "mpiprocs")
        in_chunks = re.findall(r"(\w+)=", resources.get("select", ""))
        return resource not in ("nodect", "ncpus", "mem", "vmem", "mpiprocs", *in_chunks)


def is_torque(environ: Mapping[str, str]) -> bool:
    return "TORQUE" in environ.get("PBS_VERSION", "").upper() or any(name in environ for name in _TORQUE_VARIABLES)


def node_file_hosts(environ: Mapping[str, str]) -> list[str]:
    """A name for each line. Empty on the job's other nodes, where the file does not exist."""
    path = environ.get("PBS_NODEFILE", "")
    if not os.path.exists(path):
        return []
    return read_node_file(path, "node file (PBS_NODEFILE)", checked_host)


def _has_cpuset(job_id: str) -> bool:
    try:
        with open(CPUSET_PATH) as file:
            return any(_same_job(part, job_id) for part in file.read().strip().split("/"))
    except OSError:
        return False


def _same_job(one: str, other: str) -> bool:
    """By number, since the server's name after it may be cut short."""
    return one.partition(".")[0] == other.partition(".")[0]


def holds_every_slot(report: str, job_id: str) -> bool:
    """`report` is what pbsnodes prints for one node: `np = 4` and `jobs = 0-1,3/12.srv, 2/13.srv`."""
    total = re.search(r"^\s*np = ([0-9]{1,6})\s*$", report, re.MULTILINE)
    jobs = re.search(r"^\s*jobs = (.*)$", report, re.MULTILINE)
    if not total or not jobs:
        return False
    held = 0
    for spans, owner in re.findall(r"([0-9][0-9,-]*)/([^,\s]+)", jobs[1]):
        if not _same_job(owner, job_id):
            return False
        held += sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans))
    return held >= int(total[1]) > 0


def _exec_hosts(report: str) -> dict[str, int]:
    """CPUs by short host name, from `exec_host = n1/0*8+n2/0*8` in qstat's folded lines."""
    cpus: dict[str, int] = {}
    for name, count in re.findall(r"([\w-]+)[\w.:-]*/\d+(?:\*(\d+))?", parse_attributes(report).get("exec_host", "")):
        cpus[name.lower()] = cpus.get(name.lower(), 0) + int(count or 1)
    return cpus
