"""Slurm requeues a job under its own id."""

from __future__ import annotations

import re

from cpulaunch.formatting import clock
from cpulaunch.schedulers import commands
from cpulaunch.schedulers.base import Handover, Scheduler, Stop, clock_seconds, given
from cpulaunch.schedulers.request import Request

_MAX_SIGNAL_SECONDS = 65535
_SIGNAL_EARLY_SECONDS = 60  # Slurm may send it this much too soon


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w.+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


class Slurm(Scheduler):
    title = "Slurm"
    prefix = "#SBATCH"
    submit_command = ("sbatch", "--parsable")
    job_id_pattern = r"^(\d+)(?:;\S+)?$"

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
