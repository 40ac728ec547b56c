"""LSF requeues a job under its own id: on an exit status named with `bsub -Q`, or with brequeue."""

from __future__ import annotations

import re

from cpulaunch.schedulers import commands
from cpulaunch.schedulers.base import REQUEUE_STATUS, Handover, Scheduler, checked_name, given
from cpulaunch.schedulers.request import Request


class Lsf(Scheduler):
    title = "LSF"
    prefix = "#BSUB"
    submit_command = ("bsub",)
    job_id_pattern = r"Job <(\d+)>"
    warnings = ("SIGUSR1", "SIGUSR2")
    needs_our_exit = True

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        # Brackets would make a job array, and bsub hands some directives to a shell.
        name = checked_name(request.name, r"[^\[\]\"'`$\\#]+", "leave out brackets, quotes and $ \\ #")
        slots = request.cpus_per_node or 1
        minutes = request.minutes
        return [
            f'-J "{name}"',
            "-o lsf-%J.out",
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

    def time_left(self) -> float | None:
        answer = commands.ask(["bjobs", "-noheader", "-o", "time_left", self._own_task()], self.environ)
        # L marks a run limit, where E would be only an estimate.
        found = re.fullmatch(r"(\d+):(\d+)(?::(\d+))? +L", answer.strip())
        return int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3] or 0) if found else None

    def requeue(self, restart_count: int) -> Handover:
        if str(REQUEUE_STATUS) in self.environ.get("LSB_EXIT_REQUEUE", "").split():
            return Handover(self.id, REQUEUE_STATUS)
        commands.run(["brequeue", self._own_task()], self.environ, timeout=commands.SUBMIT_SECONDS)
        return Handover(self.id, ends_this_job=True)
