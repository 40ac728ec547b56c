"""Slurm. Its CPUs are hardware threads, and it requeues a job under its own id."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from cpulaunch.errors import UserError, shown
from cpulaunch.formatting import clock
from cpulaunch.model import BatchJob, Host, Note, OuterRank
from cpulaunch.process import commands
from cpulaunch.schedulers.base import VARIABLE, AgentCommand, Handover, Scheduler, Start, Stop, clock_seconds, given
from cpulaunch.schedulers.hosts import MAX_HOSTS, count_in, expand, own_position, too_many_hosts, whole_number
from cpulaunch.schedulers.launchers import FIRST_PORT, PORT_COUNT, with_variables
from cpulaunch.schedulers.request import Request

_MAX_SIGNAL_SECONDS = 65535
_SIGNAL_EARLY_SECONDS = 60  # Slurm may send it this much too soon
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps are numbered from here
_MAX_COMPONENTS = 128  # of a heterogeneous job: Slurm's own limit
_PORTS_BETWEEN_STEPS = 7_919
# srun would take these for options, and they describe the user's tasks, not one agent per node.
_SRUN_OPTIONS = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"),
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_HINT", "SLURM_LABELIO", "SLURM_EXACT"),
)


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w.+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


class Slurm(Scheduler):
    title = "Slurm"
    prefix = "#SBATCH"
    submit_command = ("sbatch", "--parsable")
    job_id_pattern = r"^(\d+)(?:;\S+)?$"
    node_variables = ("SLURMD_NODENAME", "SLURM_NODEID", "SLURM_CPUS_ON_NODE", "SLURM_TOPOLOGY_ADDR")
    array_variable = "SLURM_ARRAY_TASK_ID"
    shell_is_on_a_node = False  # salloc

    @classmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob:
        job_id = environ["SLURM_JOB_ID"]
        if in_task(environ):  # a step is all that its tasks may use, however large the job
            cpus = step_cpus(environ)
            return BatchJob("slurm", job_id, tuple(Host(name, cpus) for name in step_hosts(environ)), cpus)
        here = count_in(environ, "SLURM_CPUS_ON_NODE")
        hosts = tuple(Host(name, cpus or here) for name, (_, cpus) in _job_nodes(environ).items())
        position = own_position(hosts, environ)
        if position is not None:
            return BatchJob("slurm", job_id, hosts, hosts[position].cpus)
        if here or not hosts:
            return BatchJob("slurm", job_id, hosts, here or count_in(environ, "SLURM_CPUS_PER_TASK"))
        elsewhere = Note("outside-allocation", f"this machine is not a node of Slurm job {job_id}; srun reaches them")
        return BatchJob("slurm", job_id, hosts, None, notes=(elsewhere._replace(warning=len(hosts) == 1),))

    @classmethod
    def task_rank(cls, environ: Mapping[str, str]) -> OuterRank | None:
        if not (in_task(environ) and environ.get("SLURM_PROCID") and environ.get("SLURM_LOCALID")):
            return None
        size = count_in(environ, "SLURM_STEP_NUM_TASKS") or count_in(environ, "SLURM_NTASKS") or 1
        hosts = step_hosts(environ)
        nodes = len(hosts) or 1
        local_size = tasks_here(environ) or -(-size // nodes)
        rank, local_rank = (whole_number(environ[name], name, 0) for name in ("SLURM_PROCID", "SLURM_LOCALID"))
        cpus = step_cpus(environ)
        outer = OuterRank(
            "srun", rank, size, local_rank, local_size, cpus=cpus and max(cpus // local_size, 1), hosts=tuple(hosts)
        )
        job, step = count_in(environ, "SLURM_JOB_ID", 0) or 0, int(environ["SLURM_STEP_ID"])
        identity = f"{job}.{step}.{environ.get('SLURM_RESTART_COUNT', '0')}"
        # Job ids count up, so jobs that run at the same time get different ports, which a hash cannot promise.
        port = FIRST_PORT + (job + step * _PORTS_BETWEEN_STEPS) % PORT_COUNT
        node = count_in(environ, "SLURM_NODEID", 0)
        return with_variables(outer, identity, node, nodes, port, hosts[0] if nodes > 1 else None)

    @classmethod
    def array_task(cls, job_id: str, environ: Mapping[str, str]) -> tuple[str, int] | None:
        return super().array_task(environ.get("SLURM_ARRAY_JOB_ID", job_id), environ)

    @classmethod
    def address_of(cls, node: str, environ: Mapping[str, str]) -> str | None:
        found = re.search(r"NodeAddr=(\S+)", commands.ask(["scontrol", "show", "node", node], environ))
        return found[1] if found else None

    @classmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        """A step for each component and size of grant, so that every agent is bound to all of its node's CPUs."""
        components = {name: component for name, (component, _) in _job_nodes(environ).items()}
        environ = {name: value for name, value in environ.items() if not name.startswith(_SRUN_OPTIONS)}
        environ["SLURM_OVERLAP"] = "1"  # as a variable, because srun before 20.11 refuses the flag
        groups: dict[tuple[int | None, int | None], dict[str, int]] = {}
        for rank, host in hosts.items():
            groups.setdefault((components.get(host.name), host.cpus), {})[host.name] = rank
        for (component, cpus), nodes in groups.items():
            options = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"]
            options += [f"--nodelist={','.join(nodes)}", *([f"--cpus-per-task={cpus}"] if cpus else [])]
            options += ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--job-name=cpulaunch"]
            options += [] if component is None else [f"--het-group={component}"]
            argv = ["srun", *options, *agent("SLURMD_NODENAME", VARIABLE)]
            yield Start(argv, {f"SLURMD_NODENAME={name}": rank for name, rank in nodes.items()}, VARIABLE, environ)

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        lines = [
            f"--job-name={_quoted(request.name)}",
            f"--nodes={request.nodes}",
            "--ntasks-per-node=1",
            given("--cpus-per-task={}", request.cpus_per_node) or "--exclusive",
            given("--time={}", request.minutes and clock(request.minutes * 60)),
            given("--mem={}", request.memory("G", "M")),
            given("--partition={}", request.queue),
            given("--account={}", request.account),
            given("--array=1-{}", request.array),
        ]
        if request.requeue:
            # Behind our own timer, for a node where scontrol does not answer.
            seconds = min(request.margin - _SIGNAL_EARLY_SECONDS, _MAX_SIGNAL_SECONDS)
            lines += [
                "--requeue",
                "--open-mode=append",
                f"--signal=B:USR1@{seconds}" if seconds > 0 else None,
            ]
        return lines

    @property
    def cluster(self) -> str:
        return self.environ.get("SLURM_CLUSTER_NAME", "")

    def restarts(self) -> int:
        count = self.environ.get("SLURM_RESTART_COUNT", "")
        return int(count) if count.isdecimal() else 0

    def _record(self) -> dict[str, str]:
        argv = ["scontrol", "show", "job", self.id]
        # Slurm's TERM to every process may hit the first try.
        text = commands.ask(argv, self.environ) or commands.ask(argv, self.environ)
        # An array's last task shares its id with the whole array. The first line holds the user's own text.
        own = next((part for part in text.split("\n\n") if part.startswith(f"JobId={self.id} ")), "")
        return dict(reversed(re.findall(r"(\w+)=(\S*)", own.partition("\n")[2])))

    def time_left(self) -> float | None:
        record = self._record()
        limit, used = (clock_seconds(record.get(key, "")) for key in ("TimeLimit", "RunTime"))
        return None if limit is None or used is None else limit - used

    def obstacle(self) -> str | None:
        record = self._record()
        if not record:
            return "scontrol does not answer on this node"
        if record.get("BatchFlag") == "0":
            return "this is an interactive job; submit it with sbatch"
        return "it was not submitted as requeueable; add #SBATCH --requeue" if record.get("Requeue") == "0" else None

    def why_stopped(self) -> Stop:
        record = self._record()
        if not record or self._was_requeued(record):
            return Stop.ITS_DECISION
        return Stop.CUT_SHORT if _was_cut_short(record) else Stop.CANCELLED

    def preempted(self) -> bool:
        return _on_notice(self._record())

    def _was_requeued(self, record: dict[str, str]) -> bool:
        count = record.get("Restarts", "")
        return count.isdecimal() and int(count) > self.restarts()

    def requeue(self, restart_count: int) -> Handover:
        record = self._record()
        if not self._was_requeued(record):  # by the script's own handler
            # scontrol would bring a cancelled job back to life.
            if record.get("JobState") in ("CANCELLED", "COMPLETING") and not _was_cut_short(record):
                raise commands.CommandFailed("it was cancelled")
            commands.run(["scontrol", "requeue", self._own_task()], self.environ, timeout=commands.SUBMIT_SECONDS)
        return Handover(self.id, ends_this_job=True)

    def _own_task(self) -> str:
        array, task = (self.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
        return f"{array}_{task}" if array and task else self.id


def _was_cut_short(record: dict[str, str]) -> bool:
    return _on_notice(record) or record.get("JobState") == "TIMEOUT" or record.get("Reason") == "TimeLimit"


def _on_notice(record: dict[str, str]) -> bool:
    return record.get("JobState") == "PREEMPTED" or record.get("PreemptTime", "None") != "None"


def in_task(environ: Mapping[str, str]) -> bool:
    """Whether srun started this. A batch script has SLURM_PROCID too, and `srun --pty` gives a shell."""
    step = environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ


def counts_per_node(environ: Mapping[str, str], name: str) -> list[int]:
    """`72(x2),36` is 72, 72, 36."""
    counts: list[int] = []
    for item in environ[name].split(",") if environ.get(name, "").strip() else []:
        match = re.fullmatch(r"([1-9][0-9]{0,6})(?:\(x([1-9][0-9]{0,8})\))?", item.strip())
        if not match:
            raise UserError(f"{name}: {shown(environ[name])} is not a list of counts such as 72(x2),36")
        if len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise too_many_hosts(name)
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _job_nodes(environ: Mapping[str, str]) -> dict[str, tuple[int | None, int | None]]:
    """By name: the component of a heterogeneous job that has the node, and its CPUs there."""
    nodes: dict[str, tuple[int | None, int | None]] = {}
    # A job that was submitted from a heterogeneous one inherits these variables.
    is_own = environ.get("SLURM_JOB_ID_HET_GROUP_0", environ.get("SLURM_JOB_ID")) == environ.get("SLURM_JOB_ID")
    components = range(min(count_in(environ, "SLURM_HET_SIZE") or 0, _MAX_COMPONENTS) if is_own else 0)
    for component in components or [None]:
        ending = "" if component is None else f"_HET_GROUP_{component}"
        names = _names(environ, "SLURM_JOB_NODELIST" + ending, "SLURM_NODELIST" + ending)
        counts = counts_per_node(environ, "SLURM_JOB_CPUS_PER_NODE" + ending)
        if names and counts and len(counts) != len(names):
            raise UserError(
                f"SLURM_JOB_NODELIST{ending} names {len(names)} nodes and SLURM_JOB_CPUS_PER_NODE{ending} counts "
                f"{len(counts)}; leave both as Slurm set them"
            )
        for index, name in enumerate(names):
            # A step runs in one component, so of two on one node the first counts.
            nodes.setdefault(name, (component, counts[index] if counts else None))
        if len(nodes) > MAX_HOSTS:
            raise too_many_hosts("SLURM_JOB_NODELIST" + ending)
    return nodes


def step_hosts(environ: Mapping[str, str]) -> list[str]:
    return _names(environ, "SLURM_STEP_NODELIST") or _names(environ, "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def tasks_here(environ: Mapping[str, str]) -> int | None:
    name = "SLURM_STEP_TASKS_PER_NODE" if "SLURM_STEP_TASKS_PER_NODE" in environ else "SLURM_TASKS_PER_NODE"
    tasks, node = counts_per_node(environ, name), count_in(environ, "SLURM_NODEID", 0) or 0
    return tasks[node] if node < len(tasks) else None


def step_cpus(environ: Mapping[str, str]) -> int | None:
    """The CPUs of all of this step's tasks on this node."""
    per_task = count_in(environ, "SLURM_CPUS_PER_TASK")
    limits = [count_in(environ, "SLURM_CPUS_ON_NODE"), per_task and per_task * (tasks_here(environ) or 1)]
    return min(filter(None, limits), default=None)


def _names(environ: Mapping[str, str], *variables: str) -> list[str]:
    return next((expand(environ[name], name) for name in variables if environ.get(name, "").strip()), [])
