"""A barrier among the processes that map one file.

It is made of POSIX semaphores, whose posts and waits order memory on every processor. Flags in plain memory would do
on x86, but aarch64 may show a flag before the data that it announces.
"""

from __future__ import annotations

import ctypes
import errno
import os
import time
from collections.abc import Callable

_SEMAPHORE_BYTES = 128  # more than any libc's sem_t, and a cache line of its own
_MIN_SPIN_SECONDS, _MAX_SPIN_SECONDS = 0.00002, 0.001  # waking from a sleep takes longer than a small all-reduce
_SLEEP_SECONDS = 0.05

_libc, _libc_with_gil = ctypes.CDLL(None, use_errno=True), ctypes.PyDLL(None)


def _rounds(size: int) -> int:
    return (size - 1).bit_length()


def bytes_needed(size: int) -> int:
    return size * _rounds(size) * _SEMAPHORE_BYTES


class Barrier:
    """A dissemination barrier: in round k, each rank posts to the one 2**k above it and waits for the one below."""

    def __init__(self, address: int, rank: int, size: int) -> None:
        """Sets up this rank's semaphores. No rank may wait before all have done so."""

        def semaphore(owner: int, turn: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(address + (owner % size * _rounds(size) + turn) * _SEMAPHORE_BYTES)

        self._spin_seconds = _MAX_SPIN_SECONDS
        self._rounds = [
            (semaphore(rank + 2**turn, turn), semaphore(rank, turn), (rank - 2**turn) % size)
            for turn in range(_rounds(size))
        ]
        for _, own, _ in self._rounds:
            if _libc.sem_init(own, 1, 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def wait(self, check: Callable[[int, float], Exception | None]) -> None:
        """After each sleep, `check(awaited_rank, seconds_slept)` may give an error that ends the wait."""
        for theirs, own, awaited in self._rounds:
            _libc_with_gil.sem_post(theirs)
            if not self._spin(own):
                _sleep(own, awaited, check)

    def _spin(self, semaphore: ctypes.c_void_p) -> bool:
        """Shorter after each failure: where CPUs are shared, the awaited rank may need this one."""
        deadline = time.perf_counter() + self._spin_seconds
        while _libc_with_gil.sem_trywait(semaphore):
            if time.perf_counter() > deadline:
                self._spin_seconds = max(self._spin_seconds / 2, _MIN_SPIN_SECONDS)
                return False
        self._spin_seconds = min(self._spin_seconds * 2, _MAX_SPIN_SECONDS)
        return True


def _sleep(semaphore: ctypes.c_void_p, awaited: int, check: Callable[[int, float], Exception | None]) -> None:
    slept = 0.0  # not read from a clock: a job that a scheduler suspends for hours has not timed out
    while True:
        until = divmod(time.time_ns() + int(_SLEEP_SECONDS * 1e9), 10**9)
        if not _libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(*until)):
            return
        slept += _SLEEP_SECONDS * (ctypes.get_errno() == errno.ETIMEDOUT)
        if error := check(awaited, slept):
            if _libc_with_gil.sem_trywait(semaphore):  # it may have posted, and only then ended
                raise error
            return
