"""A sweep as it is sent to each node: its runs, and how they are to be placed."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cpulaunch.launch.job import Job
from cpulaunch.planner.slots import Slots, plan_slots
from cpulaunch.sweep.record import FAILED, OK, Record
from cpulaunch.sweep.template import Template, Values


@dataclass(frozen=True)
class Sweep:
    template: Template
    runs: Mapping[int, Values]  # by number
    folder: str
    launch: str  # all nodes of a job, and all tasks of an array, have the same
    cores: int | None = None  # for each run
    memory: int | None = None
    metric: re.Pattern[str] | None = None
    reuses_paths: bool = False
    task: tuple[int, int] | None = None  # (index, count), in a job array
    nodes: int = 1  # or tasks of srun
    node: int = 0  # which of those tasks this is
    to_do: Sequence[int] = ()

    def command(self, run: int) -> Template:
        return self.template.filled({"run": str(run), "run_dir": self.run_dir(run), **self.runs[run]})

    def run_dir(self, run: int) -> str:
        """Absolute, for a script that changes its directory."""
        return os.path.abspath(os.path.join(self.folder, "runs", str(run)))

    def inputs(self, run: int) -> Template:
        """The command without the paths that are the run's own."""
        return self.template.filled(self.runs[run])

    def with_work_left(self, record: Record) -> Sweep:
        """What has failed before comes last: it may well use up the time, and fail again."""
        left = (run for run in self.runs if not self.is_settled(record, run))
        return replace(self, to_do=sorted(left, key=lambda run: record.status(run) == FAILED))

    def is_settled(self, record: Record, run: int) -> bool:
        status = record.status(run)
        return status == OK or (status == FAILED and record.runs[run].get("launch") == self.launch)

    def slots(self, job: Job, runs: int, at_once: int = 0) -> Slots:
        """For this node's part of so many runs."""
        share = max(math.ceil(runs / (self.nodes * (self.task[1] if self.task else 1))), 1)
        return plan_slots(job.situation, job.settings, share, self.cores, at_once)


def in_slot(job: Job, slots: Slots, index: int) -> Job:
    """Planned as any launch on those CPUs would be."""
    cpus = slots.cpus[index]
    situation = job.situation._replace(grant=job.situation.grant._replace(cpu_quota=None if cpus else slots.cores))
    chosen = {"cpus": cpus, "efficiency_cores": True} if cpus else {}
    # System calls bind just as numactl does, and save three process starts a run.
    return job.replanned(situation, whole_node=False, numactl=False, **chosen)
