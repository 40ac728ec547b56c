"""Lets DataLoader workers outlast the signals that a scheduler sends to every process of a job.

A worker's death raises an error in the main process, wherever that is, so also inside a save.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

from ..core.patching import patch
from ..core.safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_PARENT_CHECK_SECONDS = 0.5


@contextlib.contextmanager
def _masked(how: int, signals: list[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(how, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _called_by_loader() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(4):
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).endswith("dataloader"):
            return True
        frame = frame.f_back
    return False


def protect_workers(signals: list[int]) -> None:
    def start_blocked(inner: Any) -> Any:
        def start(process: Any) -> Any:
            if not _called_by_loader():
                return inner(process)
            # The worker inherits the mask, and so does each thread that it will start.
            process._cpulaunch_loader_pid = os.getpid()
            with _masked(signal.SIG_BLOCK, signals):
                return inner(process)

        return start

    def bootstrap_worker(inner: Any) -> Any:
        def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            loader = getattr(process, "_cpulaunch_loader_pid", None)
            if loader is None:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)  # a fork server may have the mask
            else:
                guarded(_ignore_stop_signals)(loader, signals)
            return inner(process, *args, **kwargs)

        return bootstrap

    if hasattr(signal, "sigtimedwait"):
        patch("walltime", "multiprocessing.process:BaseProcess.start", start_blocked)
        patch("walltime", "multiprocessing.process:BaseProcess._bootstrap", bootstrap_worker)


def _ignore_stop_signals(loader: int, signals: list[int]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_obey_only, args=(loader, signals), name="cpulaunch-signals", daemon=True).start()

    def unblocked(inner: Any) -> Any:
        def execute(*args: Any, **kwargs: Any) -> Any:
            with _masked(signal.SIG_UNBLOCK, signals):
                return inner(*args, **kwargs)

        return execute

    # A decoder that the dataset starts must still obey terminate().
    patch("walltime", "subprocess:Popen._execute_child", unblocked)


def _obey_only(loader: int, signals: list[int]) -> None:
    while True:
        received = signal.sigtimedwait(signals, _PARENT_CHECK_SECONDS)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == loader:
            os._exit(0)  # as torch's own handler does
        try:
            os.kill(loader, 0)
        except OSError:
            os._exit(0)
