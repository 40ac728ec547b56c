"""The shards' threads, each on its own CPUs with an OpenMP team of its own, and what they tell each other."""

from __future__ import annotations

import contextvars
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from ..core import torch_internals
from ..core.safety import repeat
from ..defaults.memory import stay_local
from ..telemetry import count_model_call
from .nested import Refusal

_STOP_SECONDS = 1.0  # how long an interrupt waits for a shard that is in Python, and may never come back
_SEMAPHORE_BYTES = 64  # more than sem_t takes on any platform
_process = ctypes.CDLL(None)
_GNU = hasattr(_process, "GOMP_parallel_start") and not hasattr(_process, "kmp_set_blocktime")
_end_team = partial(getattr(_process, "omp_pause_resource_all", int), 1)


class Stopped(Refusal):
    """Another shard has failed, or the script was interrupted."""


def _semaphore() -> Any:
    semaphore = ctypes.create_string_buffer(_SEMAPHORE_BYTES)
    _process.sem_init(semaphore, 0, 0)
    return semaphore


class Group:
    """What the shards of one pass share. Nobody waits for a shard that has ended."""

    def __init__(self, count: int) -> None:
        self.results: dict[int, Any] = {}
        self.error: BaseException | None = None
        self.ended = _semaphore()  # unlike a lock, it tells the waiting thread of a signal
        self.in_torch = [False] * count
        self.seconds = [0.0] * count  # that each shard has worked, without its waits for the others
        self._changed = threading.Condition(threading.Lock())
        self._posted: list[list[tuple[object, Any]]] = [[] for _ in range(count)]
        self._drawing = threading.Lock()
        self._draws: list[list[Any]] = []
        self._taken = [0] * count

    def all_gather(self, topic: object, value: Any) -> list[Any]:
        """Each shard's value, once all have given theirs."""
        with self._changed:
            mine = self._posted[this.index]
            mine.append((topic, value))
            self._changed.notify_all()
            while missing := {index for index, posted in enumerate(self._posted) if len(posted) < len(mine)}:
                if self.error or missing & self.results.keys():
                    raise Stopped("its shards took different paths")
                start = time.perf_counter()
                self._changed.wait()
                self.seconds[this.index] -= time.perf_counter() - start
            topics, values = zip(*(posted[len(mine) - 1] for posted in self._posted))
        if len(set(topics)) > 1:
            raise Refusal("its shards took different paths")
        return list(values)

    def once(self, topic: object, draw: Callable[[], Any]) -> Any:
        """What `draw` gave in the shard that came here first. All shards ask in one order, so draws keep theirs."""
        with self._drawing:
            number = self._taken[this.index]
            if number == len(self._draws):
                self._draws.append([topic, draw()])
            drawn_for, value = self._draws[number]
            self._taken[this.index] += 1
            if min(self._taken) > number:
                self._draws[number].clear()
        if drawn_for != topic:
            raise Refusal("its shards took different paths")
        return value

    def end(self, result: Any) -> None:
        with self._changed:
            self.results[this.index], self.in_torch[this.index] = result, False
            self._changed.notify_all()
            if len(self.results) == len(self._posted):
                _process.sem_post(self.ended)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()

    def stop(self) -> None:
        """Waits for running operators, as plain Python does: a thread inside one aborts a process that exits."""
        self.fail(Stopped("it was interrupted"))
        deadline = time.monotonic() + _STOP_SECONDS
        while len(self.results) < len(self._posted) and (any(self.in_torch) or time.monotonic() < deadline):
            time.sleep(0.005)


class _Thread(threading.local):
    group: Group
    index: int


this = _Thread()


class Threads:
    def __init__(self, shards: list[tuple[list[int], int]]) -> None:
        """`shards` has the CPUs and the thread count of each."""
        self.size, self._shards = len(shards), shards
        self.signals = 0  # that have come during a pass
        self._queues: list[queue.SimpleQueue[Any]] = []
        self._started_in: int | None = None  # the process
        self._sized_for: int | None = None  # torch's thread count
        self._turn = threading.RLock()
        self._over_cpus = 2 * sum(threads for _, threads in shards) - self.size > len(os.sched_getaffinity(0))
        if _GNU:  # a child cannot use the team that `_team_asleep` starts, and a small job has no other
            os.register_at_fork(before=_end_team)

    def run(self, job: Callable[[int], Any], count: int) -> list[Any]:
        """Each shard's result. The first error is raised once all have stopped."""
        with self._turn:
            if self._started_in != os.getpid():
                self._start()
            if self._sized_for != torch.get_num_threads():
                self._size_teams()
            results, seconds = self._run(job, count)
        count_model_call(seconds)
        return results

    def _start(self) -> None:
        for jobs in self._queues:
            jobs.put(None)
        self._queues = [queue.SimpleQueue() for _ in self._shards]
        own = os.sched_getaffinity(0)
        for index, jobs in enumerate(self._queues):
            # A thread inherits this mask. Setting its own would come after its heap's first huge page is placed.
            with suppress(OSError):  # none are named, or the launch has said that masks are refused
                os.sched_setaffinity(0, self._shards[index][0])
            try:
                repeat(partial(self._serve, index, jobs))
            finally:
                with suppress(OSError):
                    os.sched_setaffinity(0, own)
        self._started_in, self._sized_for = os.getpid(), None

    def _size_teams(self) -> None:
        threads, planned = torch.get_num_threads(), sum(threads for _, threads in self._shards)
        set_threads = torch_internals.resolve(torch_internals.SET_THREADS)

        def settle(index: int) -> None:
            own = self._shards[index][1]
            torch.get_num_threads()  # sets up this thread, which would otherwise undo the next line later
            set_threads(max(1, min(own, own * threads // planned)))

        try:
            self._run(settle, self.size)
        finally:
            set_threads(threads)  # torch also keeps the last count that was set, for threads yet to come
        self._sized_for = threads

    def _run(self, job: Callable[[int], Any], count: int) -> tuple[list[Any], list[float]]:
        group = Group(count)
        with self._team_asleep():
            try:
                for jobs in self._queues[:count]:
                    jobs.put((contextvars.copy_context(), job, group))
                while _process.sem_wait(group.ended):
                    self.signals += 1
            except BaseException:  # Ctrl-C, or a signal's handler
                self.signals += 1
                self._started_in = None  # a shard may be stuck in the script's code
                group.stop()
                raise
        error, group.error = group.error, None
        if error:
            try:
                raise error
            finally:
                del error  # or this frame and the traceback would keep each other, and the activations
        return [group.results.pop(index) for index in range(count)], group.seconds

    def _serve(self, index: int, jobs: queue.SimpleQueue[Any]) -> None:
        stay_local()
        this.index, order = index, jobs.get()
        while order:
            _work(*order)
            del order
            with self._team_asleep():
                order = jobs.get()

    @contextmanager
    def _team_asleep(self) -> Iterator[None]:
        """GNU OpenMP's idle threads spin for milliseconds, on CPUs that the other teams need now."""
        if torch.get_num_threads() == 1 or not _GNU:
            yield
        elif self._over_cpus and _end_team() == 0:
            # With more threads than CPUs, even sleeping ones, it would put a team to sleep after every operator.
            yield
        else:
            semaphore = _semaphore()
            try:
                _process.GOMP_parallel_start(_process.sem_wait, semaphore, 0)
                yield
            finally:
                for _ in range(_process.omp_get_num_threads() - 1):
                    _process.sem_post(semaphore)
                _process.GOMP_parallel_end()


def _work(context: contextvars.Context, job: Callable[[int], Any], group: Group) -> None:
    this.group, result, start = group, None, time.perf_counter()
    try:
        result = context.run(job, this.index)
    except BaseException as error:
        group.fail(error)
    del this.group
    group.seconds[this.index] += time.perf_counter() - start
    group.end(result)


def check_openmp() -> None:
    if _GNU and hasattr(_process, "omp_get_num_places") and _process.omp_get_num_places():
        raise Refusal("the script pins OpenMP's threads, which would put all shards on the same cores")
