"""Keeps our faults and threads out of the script's way, and tells the process that trains from the others."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys
from time import sleep  # by name, since tests and gevent replace time.sleep

TYPE_CHECKING = False  # importing typing would cost every Python of the job 5 ms
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAIN_PID = "CPULAUNCH_MAIN_PID"  # the process that has built a model; all that it starts are its helpers
_START_SECONDS = 10
_SMALL_STACK, _M_ARENA_MAX = 2 << 20, -8
_first_pid = os.getpid()


def say(text: str) -> None:
    try:
        if sys.__stderr__ is not None:  # else it was closed at the start, and 2 may now be a file of the script's
            os.write(2, f"cpulaunch: {text}\n".encode(errors="backslashreplace"))
    except OSError:
        pass


def guarded(function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    """`function`, but its first exception is one line on stderr, and then it does nothing."""
    failed = False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal failed
        if failed:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            failed = True
            what = name or f"{function.__module__.rpartition('.')[2]}.{getattr(function, '__name__', '')}"
            say(f"{what} failed and is switched off; the job goes on ({error!r})")
            return None

    return call


def address_space_is_limited() -> bool:
    """By `ulimit -v` or `-d`. Kept memory counts there even once it is given back, and so do a thread's reserves."""
    if sys.platform != "linux":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def _start_small_thread(function: Callable[[], None], arguments: tuple[()]) -> None:
    """A new thread would reserve a stack of `ulimit -s`, and 64 MiB for a malloc arena of its own."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    usual = _thread.stack_size(_SMALL_STACK)
    try:
        _thread.start_new_thread(function, arguments)
    finally:
        _thread.stack_size(usual)


def repeat(task: Callable[[], float | None]) -> None:
    """Runs `task` in a thread that the script cannot see. It returns the seconds until its next turn, or None."""
    safe = guarded(task)
    starting = _thread.allocate_lock()
    starting.acquire()

    def loop() -> None:
        starting.release()
        while (seconds := safe()) is not None:
            sleep(seconds)

    # Signals must interrupt the main thread, so this one blocks all. `signal` would import enum.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        (_start_small_thread if address_space_is_limited() else _thread.start_new_thread)(loop, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    # Before Python 3.11.6, a thread that first runs while a short script shuts down crashes the process.
    starting.acquire(timeout=_START_SECONDS)


def claim_training() -> None:
    """The first process to build a model is the one that trains, however many wrappers have started it."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.current_process().daemon):  # a pool's or a loader's worker
        os.environ.setdefault(MAIN_PID, str(os.getpid()))


def is_training() -> bool:
    return os.environ.get(MAIN_PID) == str(os.getpid())


def is_main() -> bool:
    """Whether this Python trains, or still may: it is no worker, and no process that trains has started it."""
    return not _spawned and os.getpid() == _first_pid and (MAIN_PID not in os.environ or is_training())


def _command_line() -> str:
    try:
        with open("/proc/self/cmdline", encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return "\0".join(getattr(sys, "orig_argv", ()))


_spawned = any(sign in _command_line() for sign in ("\0from multiprocessing.", "loky.backend."))
