"""What is known of a watched job: its machine, plan and quota, and the history of its samples."""

from __future__ import annotations

import os
import re
import shlex
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cpulaunch.launch.job import Job
from cpulaunch.model import Machine, Share
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.hardware import read_hardware
from cpulaunch.probe.root import Root
from cpulaunch.process import tree
from cpulaunch.watch import procfs
from cpulaunch.watch.frames import Frame, RankView, Sample, Timeline

_MAX_COMMAND = 300
_RECENT_SAMPLES = 30
# Imports are serial and full of page faults. Without steps to go by, this much of a start is not judged.
START_SECONDS = 15.0
_DDP_CODE = re.compile(
    r"^[^#\n]*(init_process_group|DistributedDataParallel|Accelerator\(|TrainingArguments|strategy\s*=\s*.ddp)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class WatchedJob:
    command: str
    machine: Machine
    shares: Mapping[int, Share] = field(default_factory=dict)  # by local rank; none for a job seen from outside
    allocator: str = "system"
    cpu_quota: float | None = None
    cpu_stat_path: str | None = None  # of the cgroup that holds the quota
    granted_cpus: int | None = None  # what the scheduler allows on this node, where the mask does not say
    flags: tuple[str, ...] = ()  # that it was launched with, like --threads=4
    has_ddp_code: bool = False

    @property
    def from_outside(self) -> bool:
        return not self.shares

    def share(self, view: RankView) -> Share | None:
        if len(self.shares) != 1:
            return self.shares.get(view.rank)
        # The plan says nothing of ranks that its one process starts by itself, as torchrun does.
        return next(iter(self.shares.values())) if view.ranks == 1 else None

    def cpus_of(self, view: RankView) -> frozenset[int]:
        share = self.share(view)
        return frozenset(share.cpus) if share else view.reach

    def all_cpus(self, views: Iterable[RankView]) -> frozenset[int]:
        if self.shares:
            return frozenset(cpu for share in self.shares.values() for cpu in share.cpus)
        return frozenset(cpu for view in views for cpu in view.reach)

    def nodes_of(self, view: RankView) -> frozenset[int]:
        """The NUMA nodes whose memory is local to the rank. CPUs without memory use the nearest."""
        cpus = self.cpus_of(view)
        with_memory = [node.id for node in self.machine.nodes if node.has_memory]
        local = set()
        for node in self.machine.nodes:
            if node.cpus & cpus and node.has_memory:
                local.add(node.id)
            elif node.cpus & cpus and with_memory:
                distances = {other: node.distances.get(other, 0) for other in with_memory}
                local |= {other for other, far in distances.items() if far == min(distances.values())}
        return frozenset(local)

    def remote_bytes(self, view: RankView) -> int:
        local = self.nodes_of(view)
        return sum(size for node, size in view.bytes_by_node.items() if node not in local)

    def misplaced(self, view: RankView) -> int:
        """How many working threads and workers last ran where the plan does not put them."""
        share = self.share(view)
        if share is None:
            return 0
        places = [thread.cpu for thread in view.active_threads] + [worker.cpu for worker in view.workers]
        return sum(cpu not in share.cpus for cpu in places)


class History:
    """In bounded memory, however long the job runs."""

    def __init__(self, job: WatchedJob) -> None:
        self.job = job
        self.timeline = Timeline()
        self.recent: deque[Frame] = deque(maxlen=_RECENT_SAMPLES)
        self.views: dict[int, RankView] = {}  # now
        self.working_views: dict[int, RankView] = {}  # the last ones from the midst of the work
        self.seconds = 0.0
        self.steps = 0

    def add(self, sample: Sample) -> None:
        frame = sample.frame
        steps = max((int(tally.steps) for tally in frame.ranks.values()), default=0)
        # A view counts once work has followed it, since the last one shows a job that is packing up.
        if sample.views and (steps or not self.steps):
            for rank, view in self.views.items():
                kept = self.working_views.get(rank)
                between_epochs = kept and kept.workers and not view.workers
                if not between_epochs:
                    self.working_views[rank] = view
        self.views = sample.views
        self.steps += steps
        self.seconds = frame.start + frame.seconds
        self.recent.append(frame)
        self.timeline.append(frame)

    def steady(self, frames: list[Frame]) -> list[Frame]:
        """Those of `frames` that lie inside the training loop, without its start and its end."""
        if not self.steps:
            start = 0 if self.job.from_outside else START_SECONDS
            return [frame for frame in frames if frame.start >= start and frame.ranks]
        stepping = [index for index, frame in enumerate(frames) if frame.all_ranks.steps]
        return frames[stepping[0] + 1 : stepping[-1]] if stepping else []


def launched_job(job: Job) -> WatchedJob:
    situation = job.situation
    shares = {rank.local_rank: rank.share for rank in job.plan.ranks}
    limits = [source.cpus for source in (situation.outer, situation.batch) if source and source.cpus]
    command = shlex.join(job.target.words) if job.target else ""
    quota, stat_path = _quota("self")
    return WatchedJob(
        command[:_MAX_COMMAND],
        situation.machine,
        shares,
        job.plan.allocator,
        quota,
        stat_path,
        min(limits, default=None),
        tuple(job.settings.flags()),
        _has_ddp_code(job.target.words if job.target else (), os.curdir),
    )


def running_job(pid: int) -> WatchedJob:
    machine, _ = read_hardware(Root(), recorded=False)
    program, *args = tree.command(pid)
    command = shlex.join([os.path.basename(program), *args])
    quota, stat_path = _quota(pid)
    allocator, ddp = _allocator(pid), _has_ddp_code(args, f"/proc/{pid}/cwd")
    return WatchedJob(command[:_MAX_COMMAND], machine, {}, allocator, quota, stat_path, has_ddp_code=ddp)


def _has_ddp_code(command: Iterable[str], folder: str) -> bool:
    """Whether the script of this command shows any. What it imports is not searched, so in doubt it has none."""
    script = next((os.path.join(folder, part) for part in command if part.endswith(".py")), "")
    return os.path.isfile(script) and bool(_DDP_CODE.search(procfs.read(script)))


def _quota(pid: int | str) -> tuple[float | None, str | None]:
    found = Cgroups(Root(), pid).cpu_quota()
    return (found[0], f"{found[1]}/cpu.stat") if found else (None, None)


def _allocator(pid: int) -> str:
    environ = procfs.environ(pid)
    if "/native/allocator.so" in procfs.read(f"/proc/{pid}/maps"):
        return "tensor"
    if preloaded := re.search(r"lib(\w+malloc)", environ.get("LD_PRELOAD", "")):
        return preloaded[1]
    return "glibc" if "glibc.malloc.mxfast=0" in environ.get("GLIBC_TUNABLES", "") else "system"
