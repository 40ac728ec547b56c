"""Keeps our faults out of the script, and tells its main process from those that it starts."""

from __future__ import annotations

import os

TYPE_CHECKING = False  # importing typing would cost every Python of the job 5 ms
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAIN_PID = "CPULAUNCH_MAIN_PID"


def say(text: str) -> None:
    try:  # noqa: SIM105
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


def claim_main() -> None:
    if not os.environ.get(MAIN_PID):
        os.environ[MAIN_PID] = str(os.getpid())


def is_main() -> bool:
    """Whether this is a rank's first Python, also behind a wrapper, and not a worker or subprocess of it."""
    return os.environ.get(MAIN_PID) == str(os.getpid())
