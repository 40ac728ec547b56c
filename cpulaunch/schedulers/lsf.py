"""LSF. It requeues a job under its own id: on an exit status named with `bsub -Q`, or with brequeue."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from cpulaunch.errors import UserError, shown
from cpulaunch.model import BatchJob, Host
from cpulaunch.process import commands
from cpulaunch.schedulers.base import (
    REQUEUE_STATUS,
    VARIABLE,
    AgentCommand,
    Handover,
    Scheduler,
    Start,
    checked_name,
    clock_seconds,
    given,
)
from cpulaunch.schedulers.hosts import checked_host, count_in, cpus_here, merge_slots, whole_number
from cpulaunch.schedulers.request import Request


class Lsf(Scheduler):
    title = "LSF"
    prefix = "#BSUB"
    submit_command = ("bsub",)
    job_id_pattern = r"Job <(\d+)>"
    warnings = ("SIGUSR1", "SIGUSR2")
    needs_our_exit = True
    exclusive_is_one_slot = True
    array_variable = "LSB_JOBINDEX"

    @classmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob:
        source = "LSB_MCPU_HOSTS"
        words = environ.get(source, "").split()
        if len(words) % 2:
            raise UserError(
                f"{source}: {shown(environ[source])} is not pairs of a host and its slots, such as 'a 8 b 8'"
            )
        slots = [
            (checked_host(name, source), whole_number(count, source)) for name, count in zip(words[::2], words[1::2])
        ]
        slots = slots or [(checked_host(name, "LSB_HOSTS"), 1) for name in environ.get("LSB_HOSTS", "").split()]
        hosts = merge_slots(slots, source)
        cpus = cpus_here(hosts, environ) if hosts else count_in(environ, "LSB_DJOB_NUMPROC")
        return BatchJob("lsf", environ["LSB_JOBID"], hosts, cpus)

    @classmethod
    def array_task(cls, job_id: str, environ: Mapping[str, str]) -> tuple[str, int] | None:
        return None if environ.get("LSB_JOBINDEX") == "0" else super().array_task(job_id, environ)

    @classmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        for rank, host in hosts.items():
            argv = ["blaunch", "-no-shell", host.name, *agent(str(rank), VARIABLE)]
            yield Start(argv, {str(rank): rank}, VARIABLE, environ)

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        # Brackets would make a job array, and bsub hands some directives to a shell.
        name = checked_name(request.name, r"[^\[\]\"'`$\\#]+", "leave out brackets, quotes and $ \\ #")
        slots = request.cpus_per_node or 1
        minutes = request.minutes
        return [
            f'-J "{name}[1-{request.array}]"' if request.array else f'-J "{name}"',
            "-o lsf-%J-%I.out" if request.array else "-o lsf-%J.out",
            f"-n {request.nodes * slots}",
            f'-R "span[ptile={slots}]"',
            None if request.cpus_per_node else "-x",
            None if minutes is None else f"-W {minutes // 60}:{minutes % 60:02}",
            given('-R "rusage[mem={}]"', request.memory("GB", "MB")),
            given("-q {}", request.queue),
            given("-P {}", request.account),
            *(["-r", f'-Q "{REQUEUE_STATUS}"'] if request.requeue else []),
        ]

    @property
    def cluster(self) -> str:
        return self.environ.get("LSB_EXEC_CLUSTER", "") + self.environ.get("LSB_JOBINDEX", "")

    def _own_task(self) -> str:
        index = self.environ.get("LSB_JOBINDEX", "0")
        return self.id if index == "0" or "[" in self.id else f"{self.id}[{index}]"

    def _field(self, name: str) -> str:
        return commands.ask(["bjobs", "-noheader", "-o", name, self._own_task()], self.environ)

    def time_left(self) -> float | None:
        found = re.fullmatch(r"(\d+):(\d+)(?::(\d+))? *([LEX])", self._field("time_left"))
        if not found:
            return None
        if found[4] == "L":
            return int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3] or 0)
        # The job has an estimated run time (E), or has outrun it (X). LSF ends it only at the limit.
        limit, used = _seconds(self._field("runtimelimit"), 60), _seconds(self._field("run_time"), 1)
        return None if not limit or used is None else limit - used

    def requeue(self, restart_count: int) -> Handover:
        if str(REQUEUE_STATUS) in self.environ.get("LSB_EXIT_REQUEUE", "").split():
            return Handover(self.id, REQUEUE_STATUS)
        commands.run(["brequeue", self._own_task()], self.environ, timeout=commands.SUBMIT_SECONDS)
        return Handover(self.id, ends_this_job=True)


def _seconds(text: str, unit: int) -> float | None:
    """From `90.0/host` or `35 second(s)`, or from HH:MM:SS where a site has chosen that format."""
    number = re.split("[ /]", text)[0]
    seconds = clock_seconds(number)
    return seconds if seconds is None or ":" in number else seconds * unit
