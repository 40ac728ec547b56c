"""Grid Engine. It runs a job again, under its own id, when its script exits with 99."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.formatting import clock
from cpulaunch.model import BatchJob, Host
from cpulaunch.process import commands
from cpulaunch.schedulers.base import (
    REQUEUE_STATUS,
    STDIN,
    AgentCommand,
    Handover,
    Scheduler,
    Start,
    beside_qsub,
    checked_name,
    clock_seconds,
    for_shell,
    given,
)
from cpulaunch.schedulers.hosts import checked_host, count_in, cpus_here, merge_slots, read_node_file, whole_number
from cpulaunch.schedulers.request import Request


class GridEngine(Scheduler):
    title = "Grid Engine"
    prefix = "#$"
    submit_command = ("qsub", "-terse")
    job_id_pattern = r"^(\d+)\S*\s*$"
    kill_notices = ("SIGUSR2",)
    needs_our_exit = True
    reserves_whole_nodes = False
    array_variable = "SGE_TASK_ID"

    @classmethod
    def installed(cls, environ: Mapping[str, str]) -> bool:
        return beside_qsub("qconf", environ)

    @classmethod
    def in_job(cls, environ: Mapping[str, str], named: bool) -> bool:
        """JOB_ID alone is too common a name to go by."""
        return any(name in environ for name in ("NSLOTS", "PE_HOSTFILE"))

    @classmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob:
        path = environ.get("PE_HOSTFILE", "")
        if not os.path.exists(path):  # no parallel environment, or not the job's first node
            alone = (count_in(environ, "NHOSTS") or 1) == 1
            return BatchJob("gridengine", environ["JOB_ID"], (), count_in(environ, "NSLOTS") if alone else None)
        hosts = merge_slots(read_node_file(path, "host file (PE_HOSTFILE)", _read_line), "PE_HOSTFILE")
        return BatchJob("gridengine", environ["JOB_ID"], hosts, cpus_here(hosts, environ))

    @classmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        for rank, host in hosts.items():
            argv = ["qrsh", "-inherit", host.name, for_shell(agent(str(rank), STDIN))]
            yield Start(argv, {str(rank): rank}, STDIN, environ)

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        name = checked_name(
            request.name,
            r"[A-Za-z_][\w.+=%,-]{0,235}",
            "start with a letter, and use letters, digits and _.+=%,-",
        )
        slots = request.nodes * (request.cpus_per_node or 1)
        if slots > 1 and request.parallel_environment is None:
            raise UserError("several slots need a parallel environment; add --pe NAME, from `qconf -spl`")
        return [
            f"-N {name}",
            "-S /bin/bash",
            "-cwd",
            "-j y",
            given(f"-pe {{}} {slots}", request.parallel_environment),
            given("-l h_rt={}", request.walltime and clock(request.walltime)),
            given("-l mem_free={}", request.memory("G", "M")),
            given("-q {}", request.queue),
            given("-A {}", request.account),
            given("-t 1-{}", request.array),
            *(["-r y", "-notify"] if request.requeue else []),
        ]

    @property
    def cluster(self) -> str:
        return "".join(self.environ.get(name, "") for name in ("SGE_ROOT", "SGE_CELL", "SGE_TASK_ID"))

    def restarts(self) -> int | None:
        return 0 if self.environ.get("RESTARTED") == "0" else None

    def time_left(self) -> float | None:
        job = commands.ask(["qstat", "-j", self.id.partition(".")[0]], self.environ)
        requested = " ".join(re.findall(r"^hard.resource_list.*", job, re.MULTILINE))
        queue = f"{self.environ.get('QUEUE')}@{self.environ.get('HOSTNAME')}"
        allowed = commands.ask(["qconf", "-sq", queue], self.environ)
        values = re.findall(r"\b[sh]_rt[= ]+([\d:.]+)", f"{requested}\n{allowed}")
        limit = min(filter(None, map(clock_seconds, values)), default=None)
        return limit and limit - (time.time() - self._started())

    def _started(self) -> float:
        try:
            return os.path.getmtime(os.path.join(self.environ["SGE_JOB_SPOOL_DIR"], "config"))
        except (KeyError, OSError):
            import psutil

            return float(psutil.Process(os.getsid(0)).create_time())

    def requeue(self, restart_count: int) -> Handover:
        if not _is_the_job_itself():
            # Lines after ours would run, and replace our exit status with theirs.
            task = self.environ.get("SGE_TASK_ID", "")
            own = f"{self.id}.{task}" if task.isdecimal() and "." not in self.id else self.id
            try:
                commands.run(["qmod", "-rj", own], self.environ, timeout=commands.SUBMIT_SECONDS)
                return Handover(self.id, REQUEUE_STATUS, ends_this_job=True)
            except commands.CommandFailed:
                say(f"qmod refused, so the job script must exit with {REQUEUE_STATUS}; use `exec cpulaunch`")
        return Handover(self.id, REQUEUE_STATUS)


def _is_the_job_itself() -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        parent = psutil.Process().parent()
        return parent is not None and parent.name().startswith("sge_shepherd")
    return False


def _read_line(line: str, where: str) -> tuple[str, int]:
    name, count, *_ = (*line.split(), "")  # then the queue and the processor range
    return checked_host(name, where), whole_number(count, f"{where}, slots")
