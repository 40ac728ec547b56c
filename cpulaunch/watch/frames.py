"""What the watcher saw. Frames add up, so a run of any length fits a timeline of fixed size."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import NamedTuple

ACTIVE_DEMAND = 0.2  # the share of its time that a working thread wants a CPU


def ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


@dataclass
class Tally:
    """One rank's use of the machine. `run` is seconds on a CPU, and `queued` seconds waiting for one."""

    main_run: float = 0
    main_queued: float = 0
    trainer_run: float = 0
    trainer_queued: float = 0
    trainer_user: float = 0
    trainer_system: float = 0
    minor_faults: float = 0
    worker_run: float = 0
    worker_queued: float = 0
    worker_seconds: float = 0
    worker_disk_seconds: float = 0
    other_run: float = 0
    other_queued: float = 0
    disk_read_bytes: float = 0
    polls: float = 0  # at the main thread, in a job of several ranks
    polls_at_lock: float = 0  # it slept until another thread was done, as in a collective
    polls_at_rest: float = 0  # it slept on anything else: a timer, a file, a pipe from its workers
    # The rest comes from the hook, under the names of its counters.
    steps: float = 0
    step_seconds: float = 0
    wait_seconds: float = 0
    slow_batches: float = 0
    slow_in_rhythm: float = 0
    stalls: float = 0
    stall_seconds: float = 0
    epochs: float = 0
    epoch_wait_seconds: float = 0
    fetches: float = 0
    fetch_cpu_seconds: float = 0
    fetch_blocked_seconds: float = 0
    long_fetches: float = 0
    split_passes: float = 0
    whole_calls: float = 0
    split_seconds: float = 0  # of the slowest shard in each pass
    shard_idle_seconds: float = 0  # that the mean shard waited for it

    def __add__(self, other: Tally) -> Tally:
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def run(self) -> float:
        return self.trainer_run + self.worker_run + self.other_run

    @property
    def queued(self) -> float:
        return self.trainer_queued + self.worker_queued + self.other_queued

    @property
    def wait_share(self) -> float:
        return ratio(self.wait_seconds, self.step_seconds)

    @property
    def shard_idle_share(self) -> float:
        return ratio(self.shard_idle_seconds, self.split_seconds)


@dataclass
class Frame:
    start: float = 0
    seconds: float = 0
    ranks: dict[int, Tally] = field(default_factory=dict)
    cpu_busy: dict[int, float] = field(default_factory=dict)  # seconds, whoever used them
    quota_periods: float = 0
    throttled_periods: float = 0

    def __add__(self, later: Frame) -> Frame:
        return Frame(
            self.start,
            self.seconds + later.seconds,
            {
                rank: self.ranks.get(rank, Tally()) + later.ranks.get(rank, Tally())
                for rank in sorted({*self.ranks, *later.ranks})
            },
            {cpu: busy + self.cpu_busy.get(cpu, 0) for cpu, busy in later.cpu_busy.items()},
            self.quota_periods + later.quota_periods,
            self.throttled_periods + later.throttled_periods,
        )

    @property
    def all_ranks(self) -> Tally:
        return sum(self.ranks.values(), Tally())

    @property
    def throttled_share(self) -> float:
        return ratio(self.throttled_periods, self.quota_periods)

    def load(self, cpu: int) -> float:
        return min(1.0, ratio(self.cpu_busy.get(cpu, 0), self.seconds))


def total(frames: Iterable[Frame]) -> Frame:
    frames = list(frames)
    return reduce(add, frames) if frames else Frame()


class Timeline:
    """A whole run in at most `limit` frames: when it fills, neighbours are joined."""

    def __init__(self, limit: int = 240) -> None:
        self.frames: list[Frame] = []
        self._limit = limit
        self._samples_per_frame = 1
        self._samples_in_last = 1

    def append(self, frame: Frame) -> None:
        if self._samples_in_last < self._samples_per_frame:
            self.frames[-1] += frame
            self._samples_in_last += 1
            return
        if len(self.frames) >= self._limit:
            self.frames = [total(self.frames[i : i + 2]) for i in range(0, len(self.frames), 2)]
            self._samples_per_frame *= 2
        self.frames.append(frame)
        self._samples_in_last = 1


class ThreadView(NamedTuple):
    tid: int
    name: str
    cpu: int  # where it last ran
    mask: frozenset[int]
    load: float
    demand: float  # share of recent time that it ran or wanted to


class WorkerView(NamedTuple):
    pid: int
    state: str  # busy, idle or disk
    cpu: int
    mask: frozenset[int]


class LoopView(NamedTuple):
    """What the hook knows of a rank's training loop."""

    recent: tuple[tuple[float, float], ...]  # seconds of a step, and those of them spent waiting for data
    threads: int
    script_threads: int  # what the script passed to torch.set_num_threads, or 0
    script_site: str
    distributed: bool
    workers: int
    prefetch: int
    iterable: bool
    persistent: bool
    shard_seconds: tuple[float, ...] = ()  # each one's recent time for a pass, under --split
    graph_nodes: int = 0  # of the first backward passes; 0 if none was seen
    largest_tensor: int = 0  # elements, of their weights and results
    slow_dtype: str = ""  # the 16-bit type of its products, if torch has no instructions for it
    fast_families: tuple[str, ...] = ()  # of --fast, that have taken a call


class RankView(NamedTuple):
    """One rank at one moment."""

    rank: int
    ranks: int  # that were seen on this node
    pid: int
    threads: tuple[ThreadView, ...]  # the main thread first
    workers: tuple[WorkerView, ...]
    rss_bytes: int
    bytes_by_node: dict[int, int]  # empty on a machine with one NUMA node
    loop: LoopView | None
    environ: dict[str, str]

    @property
    def active_threads(self) -> list[ThreadView]:
        return [thread for thread in self.threads if thread.demand >= ACTIVE_DEMAND]

    @property
    def reach(self) -> frozenset[int]:
        """Every CPU that some thread or worker may run on."""
        masks = {thread.mask for thread in self.threads} | {worker.mask for worker in self.workers}
        return frozenset().union(*masks)


class Sample(NamedTuple):
    frame: Frame
    views: dict[int, RankView]
