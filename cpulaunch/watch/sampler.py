"""Takes one sample of a job: every thread from /proc, joined with the hook's counters where there are any."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cpulaunch._hook.telemetry.counters import GAUGES, RING_STEPS, SUMS, VERSION, Counters, local_rank
from cpulaunch.probe.hardware import read_load
from cpulaunch.process import tree
from cpulaunch.watch import procfs
from cpulaunch.watch.frames import Frame, LoopView, RankView, Sample, Tally, ThreadView, WorkerView, ratio
from cpulaunch.watch.job import WatchedJob
from cpulaunch.watch.procfs import Thread

_WORKER_NAME = "pt_data_worker"  # older torch leaves its workers unnamed
_KEPT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "WORLD_SIZE")
_DEMAND_MEMORY_SECONDS = 3.0
_POLLS = 16  # between two samples, over all ranks
# Reading numa_maps walks the page tables under the job's lock, so it gets one part in this many of the time.
_NUMA_MAPS_BUDGET = 500


class _Pages(NamedTuple):
    by_node: dict[int, int]
    rss_bytes: int
    due: float  # when to read them again


@dataclass
class _Process:
    pid: int
    threads: list[Thread]
    environ: dict[str, str]
    counters: Counters | None
    rank: int | None
    disk_read_bytes: int
    gains: list[Thread] = field(default_factory=list)  # the threads, with counts since the last sample

    @property
    def is_worker(self) -> bool:
        return bool(self.counters and self.counters.is_worker) or self.threads[0].name == _WORKER_NAME

    @property
    def importance(self) -> tuple[float, float]:
        return (self.counters.steps if self.counters else 0, sum(thread.run for thread in self.threads))

    def gained(self, name: str) -> float:
        return float(sum(getattr(thread, name) for thread in self.gains))


def _since(now: Thread, before: Thread | None) -> Thread:
    if before is None or before.run > now.run:  # the id has passed to a new thread
        return now
    names = ("run", "queued", "user", "system", "minor_faults")
    return now._replace(**{name: getattr(now, name) - getattr(before, name) for name in names})


def _worker_state(process: _Process, seconds: float) -> str:
    """busy, idle or disk. Reads from a network sleep like an idle worker; only the hook tells them apart."""
    main = process.threads[0]
    wanting = ratio(process.gained("run") + process.gained("queued"), seconds)
    if wanting >= 0.5:
        return "busy"
    if main.state == "D" or (main.state == "S" and process.counters and process.counters.fetching):
        return "disk"
    return "busy" if main.state == "R" else "idle"


def _loop(counters: Counters, families: Iterable[str]) -> LoopView:
    steps = int(counters.steps)
    kept = range(max(0, steps - RING_STEPS + 1), steps)  # the oldest may be half overwritten
    return LoopView(
        recent=tuple(tuple(counters.recent[step % RING_STEPS]) for step in kept),
        script_site=counters.script_site.decode(errors="replace"),
        shard_seconds=tuple(counters.shard_seconds[: counters.shards]),
        slow_dtype=counters.slow_dtype.decode(errors="replace"),
        fast_families=tuple(sorted(families)),
        **{name: getattr(counters, name) for name in GAUGES},
    )


class CounterFolder:
    """Where the hook keeps a counter file for each process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._previous: dict[Path, Counters] = {}
        self.families: dict[int, set[str]] = {}  # of --fast, that ran in each rank or its workers

    def collect(self) -> tuple[dict[int, Tally], dict[int, Counters]]:
        """What each rank counted since the last call, and each live process's counters by its id.

        The files of ended processes are read a last time and removed, as every epoch has new workers.
        """
        gains: dict[int, Tally] = {}
        live: dict[Path, Counters] = {}
        for path in sorted(self._folder.glob("*-*")):
            with contextlib.suppress(OSError, ValueError):  # it is gone, or not yet written
                ended = tree.parent(int(path.name.partition("-")[0])) is None
                raw = path.read_bytes()
                if ended:
                    path.unlink()
                now, before = Counters.from_buffer_copy(raw), self._previous.get(path, Counters())
                if now.version == VERSION:
                    gain = Tally(**{name: getattr(now, name) - getattr(before, name) for name in SUMS})
                    gains[max(0, now.rank)] = gains.get(max(0, now.rank), Tally()) + gain
                    ran = now.fast_families.decode(errors="replace").split()
                    self.families.setdefault(max(0, now.rank), set()).update(ran)
                    live |= {} if ended else {path: now}
        self._previous = live
        return gains, {counters.pid: counters for counters in live.values()}


class Sampler:
    def __init__(self, pid: int, job: WatchedJob, counter_folder: Path | None = None) -> None:
        self._pid = pid
        self._job = job
        self._counters = CounterFolder(counter_folder) if counter_folder else None
        self._threads: dict[int, Thread] = {}
        self._demand: dict[int, float] = {}
        self._disk_bytes: dict[int, int] = {}
        self._memory: dict[int, _Pages] = {}
        self._polled: dict[int, Tally] = {}  # by the trainer's pid, since the last sample
        read_load(job.machine)
        self._throttling = self._read_throttling()
        self._started = self._last = time.monotonic()
        if job.from_outside:
            self.sample()  # what the job did before now is not ours to count
            self._demand.clear()
            self._started = self._last

    def sample(self) -> Sample:
        now = time.monotonic()
        frame = Frame(self._last - self._started, now - self._last)
        self._last = now
        frame.ranks, counters = self._counters.collect() if self._counters else ({}, {})
        processes = self._read_processes(counters)
        self._update_demand(processes, frame.seconds)
        views = {}
        ranks = _by_rank(processes)
        for rank, members in ranks.items():
            trainer = max((p for p in members if not p.is_worker), key=lambda p: p.importance, default=None)
            if trainer:
                views[rank] = self._view(rank, len(ranks), trainer, members, frame.seconds)
                use = _tally(trainer, members, views[rank], frame.seconds)
                frame.ranks[rank] = frame.ranks.get(rank, Tally()) + use + self._polled.get(trainer.pid, Tally())
        self._polled = {view.pid: Tally() for view in views.values()}
        self._memory = {pid: entry for pid, entry in self._memory.items() if pid in self._polled}
        self._add_machine_counts(frame)
        return Sample(frame, views)

    @property
    def polls_wanted(self) -> int:
        """How often to call `poll` before the next sample."""
        return max(2, _POLLS // len(self._polled)) if len(self._polled) > 1 else 0

    def poll(self) -> None:
        """Counters show that a rank sleeps, but not whether it waits for the others or keeps them waiting."""
        for pid, tally in self._polled.items():
            place = procfs.sleeps_in(pid)
            tally.polls += 1
            tally.polls_at_lock += "futex" in place
            tally.polls_at_rest += bool(place) and "futex" not in place

    def _read_processes(self, counters_by_pid: dict[int, Counters]) -> list[_Process]:
        processes = []
        disk_bytes = {}
        for pid in tree.job_processes(self._pid):
            threads = procfs.threads(pid)
            if not threads:
                continue
            environ, counters = procfs.environ(pid), counters_by_pid.get(pid)
            # A script that spawns its own ranks sets their variables later than /proc shows.
            rank = counters.rank if counters and counters.rank >= 0 else local_rank(environ)
            disk_bytes[pid] = procfs.disk_read_bytes(pid)
            read = max(0, disk_bytes[pid] - self._disk_bytes.get(pid, 0))
            gains = [_since(thread, self._threads.get(thread.tid)) for thread in threads]
            processes.append(_Process(pid, threads, environ, counters, rank, read, gains))
        self._threads = {thread.tid: thread for process in processes for thread in process.threads}
        self._disk_bytes = disk_bytes
        return processes

    def _update_demand(self, processes: list[_Process], seconds: float) -> None:
        weight = 1 - math.exp(-seconds / _DEMAND_MEMORY_SECONDS)
        demand = {}
        for process in processes:
            for gain in process.gains:
                now = min(1.0, ratio(gain.run + gain.queued, seconds))
                before = self._demand.get(gain.tid, now)
                demand[gain.tid] = before + weight * (now - before)
        self._demand = demand

    def _view(self, rank: int, ranks: int, trainer: _Process, members: list[_Process], seconds: float) -> RankView:
        threads = (
            ThreadView(t.tid, t.name, t.cpu, t.mask, min(1.0, ratio(t.run, seconds)), self._demand[t.tid])
            for t in trainer.gains
        )
        mains = ((process, process.threads[0]) for process in members if process.is_worker)
        workers = (WorkerView(p.pid, _worker_state(p, seconds), main.cpu, main.mask) for p, main in mains)
        families = self._counters.families.get(rank, ()) if self._counters else ()
        return RankView(
            rank=rank,
            ranks=ranks,
            pid=trainer.pid,
            threads=tuple(threads),
            workers=tuple(workers),
            rss_bytes=trainer.threads[0].rss_bytes,
            bytes_by_node=self._bytes_by_node(trainer.pid, trainer.threads[0].rss_bytes),
            loop=_loop(trainer.counters, families) if trainer.counters else None,
            environ={name: trainer.environ[name] for name in _KEPT_VARIABLES if name in trainer.environ},
        )

    def _bytes_by_node(self, pid: int, rss_bytes: int) -> dict[int, int]:
        if len(self._job.machine.nodes) < 2:
            return {}
        last = self._memory.get(pid)
        # A process that has grown by half is read at once; that cannot happen often.
        if last is None or time.monotonic() >= last.due or rss_bytes > 1.5 * last.rss_bytes:
            started = time.thread_time()
            by_node = procfs.private_bytes_by_node(procfs.read(f"/proc/{pid}/numa_maps"))
            due = time.monotonic() + (time.thread_time() - started) * _NUMA_MAPS_BUDGET
            last = self._memory[pid] = _Pages(by_node, rss_bytes, due)
        return last.by_node

    def _add_machine_counts(self, frame: Frame) -> None:
        frame.cpu_busy = {cpu: load * frame.seconds for cpu, load in read_load(self._job.machine).items()}
        earlier, self._throttling = self._throttling, self._read_throttling()
        frame.quota_periods, frame.throttled_periods = (max(0, a - b) for a, b in zip(self._throttling, earlier))

    def _read_throttling(self) -> tuple[int, int]:
        path = self._job.cpu_stat_path
        counts = dict(re.findall(r"^(\w+) (\d+)$", procfs.read(path) if path else "", re.MULTILINE))
        return int(counts.get("nr_periods", 0)), int(counts.get("nr_throttled", 0))


def _by_rank(processes: list[_Process]) -> dict[int, list[_Process]]:
    """Where there are numbered ranks, the processes without a number are their launchers."""
    numbered = any(process.rank is not None for process in processes)
    ranks: dict[int, list[_Process]] = {}
    for process in processes:
        if process.rank is not None or not numbered:
            ranks.setdefault(process.rank or 0, []).append(process)
    return dict(sorted(ranks.items()))


def _tally(trainer: _Process, members: list[_Process], view: RankView, seconds: float) -> Tally:
    workers = [process for process in members if process.is_worker]
    others = [process for process in members if not process.is_worker and process is not trainer]
    return Tally(
        main_run=trainer.gains[0].run,
        main_queued=trainer.gains[0].queued,
        trainer_run=trainer.gained("run"),
        trainer_queued=trainer.gained("queued"),
        trainer_user=trainer.gained("user"),
        trainer_system=trainer.gained("system"),
        minor_faults=trainer.gained("minor_faults"),
        worker_run=sum(process.gained("run") for process in workers),
        worker_queued=sum(process.gained("queued") for process in workers),
        worker_seconds=seconds * len(workers),
        worker_disk_seconds=seconds * sum(worker.state == "disk" for worker in view.workers),
        other_run=sum(process.gained("run") for process in others),
        other_queued=sum(process.gained("queued") for process in others),
        disk_read_bytes=sum(process.disk_read_bytes for process in members),
    )
