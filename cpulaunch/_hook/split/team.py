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
from typing import Any

import torch

from .. import torch_internals
from ..telemetry import count_model_call
from .nested import Whole

_STOP_SECONDS = 2.0  # how long an interrupt waits for the operators that are running
_SEMAPHORE_BYTES = 64  # more than sem_t takes on any platform
_process = ctypes.CDLL(None)


class _Thread(threading.local):
    meeting: Meeting | None = None
    index = 0


this = _Thread()


class Stopped(Whole):
    """Another shard has failed, or the script was interrupted."""


class Meeting:
    """What the shards of one job share. Nobody waits for a shard that has ended."""

    def __init__(self, count: int) -> None:
        self.results: dict[int, Any] = {}
        self.error: BaseException | None = None
        self.over = threading.Event()
        self.seconds = [0.0] * count  # that each shard has worked, without its waits for the others
        self._changed = threading.Condition()
        self._posted: list[list[tuple[object, Any]]] = [[] for _ in range(count)]
        self._drawing = threading.Lock()
        self._draws: list[list[Any]] = []
        self._taken = [0] * count

    def exchange(self, topic: object, value: Any) -> list[Any]:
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
            raise Whole("its shards took different paths")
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
            raise Whole("its shards took different paths")
        return value

    def end(self, index: int, result: Any) -> None:
        with self._changed:
            self.results[index] = result
            self._changed.notify_all()
            if len(self.results) == len(self._posted):
                self.over.set()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()


def meeting() -> Meeting:
    assert this.meeting, "only a shard's thread has one"
    return this.meeting


@contextmanager
def _team_asleep() -> Iterator[None]:
    """GNU OpenMP's idle threads spin for milliseconds, on CPUs that the other teams need now."""
    if torch.get_num_threads() == 1 or hasattr(_process, "kmp_set_blocktime") or not hasattr(_process, "GOMP_barrier"):
        yield
        return
    semaphore = ctypes.create_string_buffer(_SEMAPHORE_BYTES)
    _process.sem_init(semaphore, 0, 0)
    try:
        _process.GOMP_parallel_start(_process.sem_wait, semaphore, 0)
        yield
    finally:
        for _ in range(_process.omp_get_num_threads() - 1):
            _process.sem_post(semaphore)
        _process.GOMP_parallel_end()


class Team:
    def __init__(self, shards: list[tuple[list[int], int]]) -> None:
        self.size = len(shards)
        self._jobs: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in shards]
        self._turn = threading.RLock()
        for index in range(self.size):
            threading.Thread(target=self._serve, args=(index,), name=f"cpulaunch-shard-{index}", daemon=True).start()
        # Each thread has a count of its own, but torch also keeps the last one set, for threads yet to come.
        threads, set_threads = torch.get_num_threads(), torch_internals.resolve(torch_internals.SET_THREADS)

        def settle(index: int) -> None:
            if shards[index][0]:
                with suppress(OSError):  # the script has moved itself, or the launch has said that masks are refused
                    os.sched_setaffinity(0, shards[index][0])
            torch.get_num_threads()
            set_threads(max(1, min(shards[index][1], threads // self.size)))

        self.run(settle, self.size, counted=False)
        set_threads(threads)

    def run(self, job: Callable[[int], Any], count: int, counted: bool = True) -> list[Any]:
        """Each shard's result. The first error is raised once all have stopped."""
        with self._turn, _team_asleep():
            shared = Meeting(count)
            try:
                for jobs in self._jobs[:count]:
                    jobs.put((contextvars.copy_context(), job, shared))
                shared.over.wait()
            except BaseException:  # Ctrl-C, or a signal's handler
                shared.fail(Stopped("it was interrupted"))
                shared.over.wait(_STOP_SECONDS)
                raise
        error, shared.error = shared.error, None
        if error:
            try:
                raise error
            finally:
                del error  # or this frame and the traceback would keep each other, and the activations
        if counted:
            count_model_call(shared.seconds)
        return [shared.results.pop(index) for index in range(count)]

    def _serve(self, index: int) -> None:
        this.index = index
        self._work(*self._jobs[index].get())
        while True:
            with _team_asleep():
                order = self._jobs[index].get()
            self._work(*order)
            del order

    def _work(self, context: contextvars.Context, job: Callable[[int], Any], shared: Meeting) -> None:
        this.meeting, result, start = shared, None, time.perf_counter()
        try:
            result = context.run(job, this.index)
        except BaseException as error:
            shared.fail(error)
        this.meeting = None
        shared.seconds[this.index] += time.perf_counter() - start
        shared.end(this.index, result)
