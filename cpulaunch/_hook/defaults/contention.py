"""Unpins the compute threads, and stops them spinning, while other processes want their CPUs.

An idle OpenMP thread spins for milliseconds, which is fastest on cores of one's own. Beside busy
DataLoader workers or another job it burns their time, and a pinned thread that waits holds up all others.
"""

from __future__ import annotations

import _thread
import os
import time

from ..core.safety import repeat

CHECK_SECONDS = 0.25
# Shares of the time that the main thread could have run but had no CPU.
_CONTENDED, _FREE = 0.12, 0.04
_CALM_SECONDS = 2.0  # by the clock, so that they also pass while the process is stopped
_active: list[Contention] = []


def _schedstat() -> tuple[float, float]:
    """The seconds that the main thread has run, and has waited for a CPU. Zeros where the kernel does not count."""
    try:
        with open("/proc/self/schedstat", "rb") as file:
            ran, queued = file.read().split()[:2]
    except OSError:
        return 0.0, 0.0
    return int(ran) / 1e9, int(queued) / 1e9


def forget_contention() -> None:
    for contention in _active:
        contention.forget()


def _pins() -> dict[int, set[int]]:
    """The threads that have one CPU, oldest first."""
    masks = {}
    for thread in map(int, os.listdir("/proc/self/task")):
        try:
            masks[thread] = os.sched_getaffinity(thread)
        except OSError:
            continue  # it has ended
    return {thread: mask for thread, mask in masks.items() if len(mask) == 1}


def _place(masks: dict[int, set[int]]) -> None:
    for thread, mask in masks.items():
        if os.path.exists(f"/proc/self/task/{thread}"):  # the id of one that has ended may be another job's by now
            try:  # noqa: SIM105
                os.sched_setaffinity(thread, mask)
            except OSError:
                pass


def unpin(whole: set[int]) -> dict[int, set[int]]:
    """Returns the pins that it has undone. OpenMP pins each thread as it creates it, so call it again and again."""
    pins = {thread: mask for thread, mask in _pins().items() if mask != whole}
    _place(dict.fromkeys(pins, whole))
    return pins


def unpin_doubles(whole: set[int]) -> None:
    """Each Python thread that computes gets a team of its own, which OpenMP pins to the same CPUs as the first."""
    pins = _pins()
    oldest = {min(mask): thread for thread, mask in reversed(pins.items())}
    _place({thread: whole for thread, mask in pins.items() if oldest[min(mask)] != thread and mask != whole})


class Contention:
    def __init__(self, pinned: bool, spare_threads: int) -> None:
        """`spare_threads` more than torch's make a team larger than the CPUs; 0 leaves spinning alone."""
        self._pinned, self._spare_threads = pinned, spare_threads
        self._pins: dict[int, set[int]] = {}
        self._idle_team: _thread.LockType | None = None
        self.never_pin = False
        self.forget()
        _active.append(self)

    def forget(self) -> None:
        self._last, self._contended_until = _schedstat(), 0.0

    def check(self) -> float:
        before, self._last, now = self._last, _schedstat(), time.monotonic()
        ran, queued = self._last[0] - before[0], self._last[1] - before[1]
        # Not a share of the clock's time, most of which a trial spends stopped.
        if queued / max(ran + queued, CHECK_SECONDS) > (_FREE if now < self._contended_until else _CONTENDED):
            self._contended_until = now + _CALM_SECONDS
        contended = now < self._contended_until
        if self._pinned:
            self._set_pinned(not (contended or self.never_pin))
        if self._spare_threads:
            self.set_spinning(not contended)
        return CHECK_SECONDS

    def _set_pinned(self, pinned: bool) -> None:
        whole = os.sched_getaffinity(os.getpid())
        if pinned:
            _place(self._pins)
            self._pins = {}
            unpin_doubles(whole)
        else:
            self._pins.update(unpin(whole))

    def set_spinning(self, spinning: bool) -> None:
        if spinning and self._idle_team:
            self._idle_team.release()
            self._idle_team = None
        elif not spinning and not self._idle_team:
            self._idle_team = _thread.allocate_lock()
            self._idle_team.acquire()
            repeat(lambda held=self._idle_team: self._hold_idle_team(held))  # type: ignore[misc]

    def _hold_idle_team(self, released: _thread.LockType) -> None:
        """GNU OpenMP reads its spin count once, but all but stops spinning while it has more threads than
        CPUs. A sleeping team gives it those, and goes when the thread that made it ends.

        `scripts/benchmark contention` measures the gain."""
        import ctypes

        with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
            paths = {line.split(None, 5)[-1].strip() for line in maps if "/libgomp" in line}
        do_nothing = ctypes.CDLL(None).getpid
        for path in paths:
            ctypes.CDLL(path).GOMP_parallel(do_nothing, None, self._spare_threads + 1, 0)
        released.acquire()
