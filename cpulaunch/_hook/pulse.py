"""Runs a chore now and then in a background thread that the script cannot see."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import time

from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_START_SECONDS = 10


def repeat(chore: Callable[[], float | None]) -> None:
    """`chore` returns the seconds until its next turn, or None to end."""
    safe = guarded(chore)
    starting = _thread.allocate_lock()
    starting.acquire()

    def loop() -> None:
        starting.release()
        while (seconds := safe()) is not None:
            time.sleep(seconds)

    # Signals must interrupt the main thread, so this one is born deaf. `signal` would import enum.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _thread.start_new_thread(loop, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    # Before Python 3.11.6, a thread that first runs while a short script shuts down crashes the process.
    starting.acquire(timeout=_START_SECONDS)
