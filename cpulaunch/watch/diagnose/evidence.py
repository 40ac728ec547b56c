"""The evidence on one rank, and what a diagnosis makes of it.

Rules rest on what other programs' load cannot fake: CPU seconds, time blocked, masks, counts, and
the time that a thread wanted a CPU, whether or not it got one.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from cpulaunch.watch.frames import Frame, RankView, Tally, ratio, total
from cpulaunch.watch.job import WatchedJob

WAITING = 0.2  # of a step, from which waiting for data is worth a word


class Finding(NamedTuple):
    code: str
    title: str
    evidence: tuple[str, ...]
    advice: str
    flags: str  # empty where no flag would help
    ranks: tuple[int, ...] = ()
    workers: int | None = None  # the advised count, which for an iterable dataset is no flag

    @property
    def changes(self) -> dict[str, str]:
        return {**({"--workers": str(self.workers)} if self.workers else {}), **flag_values(self.flags)}


def flag_values(flags: str) -> dict[str, str]:
    """From "--workers 4 --fast"; a switch has an empty value."""
    return dict(re.findall(r"(--\S+)(?: (\w+))?", flags))


@dataclass(frozen=True)
class RankEvidence:
    job: WatchedJob
    view: RankView
    frames: list[Frame]
    use: Tally
    seconds: float
    sharers: int  # ranks that may run on the same CPUs, this one included

    @classmethod
    def over(cls, frames: list[Frame], job: WatchedJob, view: RankView, sharers: int) -> RankEvidence:
        use = sum((frame.ranks.get(view.rank, Tally()) for frame in frames), Tally())
        return cls(job, view, frames, use, sum(frame.seconds for frame in frames), sharers)

    def during(self, frames: list[Frame]) -> RankEvidence:
        return RankEvidence.over(frames, self.job, self.view, self.sharers)

    @property
    def whole(self) -> Frame:
        return total(self.frames)

    @property
    def cpus(self) -> int:
        """Logical CPUs that the rank has to itself."""
        return max(1, len(self.job.cpus_of(self.view)) // self.sharers)

    @property
    def cores(self) -> int:
        return max(1, len(self.job.machine.cores_within(self.job.cpus_of(self.view))) // self.sharers)

    @property
    def loader_cores(self) -> int:
        return int(dict(flag.partition("=")[::2] for flag in self.job.flags).get("--loader-cores", 0))

    @property
    def compute_cores(self) -> int:
        return max(1, self.cores - self.loader_cores)

    @property
    def timed(self) -> bool:
        """Whether the hook timed this rank's steps."""
        return self.view.loop is not None and self.use.steps > 0

    @property
    def threads(self) -> int:
        if self.view.loop and self.view.loop.threads:
            return self.view.loop.threads
        return max(1, len(self.view.active_threads))

    @property
    def workers(self) -> int:
        return self.view.loop.workers if self.view.loop and self.timed else len(self.view.workers)

    @property
    def iterable(self) -> bool:
        """Whether the dataset is, which makes --workers refuse it."""
        return bool(self.view.loop and self.view.loop.iterable)

    @property
    def demand(self) -> float:
        """How many of the rank's threads wanted a CPU, on average."""
        return ratio(self.use.run + self.use.queued, self.seconds)

    @property
    def main_demand(self) -> float:
        return ratio(self.use.main_run + self.use.main_queued, self.seconds)

    @property
    def worker_demand(self) -> float:
        """The share of its time that a worker wanted a CPU."""
        return ratio(self.use.worker_run + self.use.worker_queued, self.use.worker_seconds)

    @property
    def worker_cpu_seconds(self) -> float:
        # Workers of short epochs come and go between two samples, but their fetches are counted.
        return max(self.use.worker_run, self.use.fetch_cpu_seconds if self.workers else 0)

    @property
    def model_seconds(self) -> float:
        """A step without its wait for data and, like `batch_seconds`, without queueing for a CPU."""
        use = self.use
        elapsed = use.step_seconds - use.wait_seconds
        # Some of the queueing falls into the waits, so taking it all off may leave less than the CPU time.
        on_cpu = use.main_run - (0 if self.workers else use.fetch_cpu_seconds)
        return max(1e-6, ratio(min(elapsed, max(elapsed - use.main_queued, on_cpu)), use.steps))

    @property
    def batch_cpu_seconds(self) -> float:
        return ratio(self.use.fetch_cpu_seconds, self.use.fetches)

    @property
    def batch_blocked_seconds(self) -> float:
        return ratio(self.use.fetch_blocked_seconds, self.use.fetches)

    @property
    def batch_seconds(self) -> float:
        """What one worker needs for one batch when it has a CPU."""
        return self.batch_cpu_seconds + self.batch_blocked_seconds

    @property
    def data_wait_share(self) -> float:
        """Without the starts of epochs, which have a cause of their own."""
        return ratio(self.use.wait_seconds - self.use.epoch_wait_seconds, self.use.step_seconds)

    @property
    def workers_needed(self) -> int:
        """To make batches as fast as the model takes them, with a fifth to spare."""
        return max(1, math.ceil(1.2 * self.batch_seconds / self.model_seconds))

    @property
    def can_run_ddp(self) -> bool:
        return self.job.has_ddp_code or self.in_process_group

    @property
    def in_process_group(self) -> bool:
        return self.view.loop.distributed if self.view.loop else self.view.environ.get("WORLD_SIZE", "1") != "1"

    def already_has(self, flags: str) -> bool:
        """Whether these flags would change nothing."""
        present = {*self.job.flags, f"--workers={self.workers}", f"--threads={self.threads}"}
        present |= {f"--prefetch={self.view.loop.prefetch}"} if self.view.loop else set()
        return all(f"{flag}={value}".rstrip("=") in present for flag, value in flag_values(flags).items())

    def worker_flags(self, workers: int) -> str:
        """Flags that give this many busy workers CPUs on which no compute thread runs."""
        siblings = self.cpus - self.cores
        flags = [] if self.iterable else [f"--workers {workers}"]
        if workers > siblings:
            cores = math.ceil(workers * self.cores / self.cpus)
            flags.append(f"--loader-cores {cores}" if cores < self.cores else "--threads 1")
        return " ".join(flags)

    def fair_workers(self) -> int:
        """The workers' part of the CPUs, if these are shared out by the CPU time that each side needs."""
        model = self.use.trainer_run - (0 if self.workers else self.use.fetch_cpu_seconds)
        if self.timed:  # compute threads that spin while they wait for data need nothing
            model = min(model, self.model_seconds * self.use.steps * self.threads)
        loading = max(self.use.worker_run, self.use.fetch_cpu_seconds)
        return max(1, round(self.cpus * ratio(loading, loading + model)))
