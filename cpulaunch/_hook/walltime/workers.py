"""Lets DataLoader workers outlast the signals that a scheduler sends to every process of a job.

A worker's death raises an error in the main process, wherever that is, so also inside a save.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

from ..imports import after_import
from ..safety import guarded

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


def protect(signals: list[int]) -> None:
    def patch(module: Any) -> None:
        start, bootstrap = module.BaseProcess.start, module.BaseProcess._bootstrap

        def start_blocked(process: Any) -> None:
            if not _called_by_loader():
                start(process)
                return
            # The worker inherits the mask, and so does each thread that it will start.
            process._cpulaunch_loader_pid = os.getpid()
            with _masked(signal.SIG_BLOCK, signals):
                start(process)

        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            loader = getattr(process, "_cpulaunch_loader_pid", None)
            if loader is None:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)  # a fork server may have the mask
            else:
                guarded(_become_worker)(loader, signals)
            return bootstrap(process, *args, **kwargs)

        module.BaseProcess.start, module.BaseProcess._bootstrap = start_blocked, _bootstrap

    if hasattr(signal, "sigtimedwait"):
        after_import("multiprocessing.process", patch)


def _become_worker(loader: int, signals: list[int]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_obey_only, args=(loader, signals), name="cpulaunch-signals", daemon=True).start()
    after_import("subprocess", lambda module: _unblock_for_programs(module, signals))


def _obey_only(loader: int, signals: list[int]) -> None:
    while True:
        received = signal.sigtimedwait(signals, _PARENT_CHECK_SECONDS)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == loader:
            os._exit(0)  # as torch's own handler does
        try:
            os.kill(loader, 0)
        except OSError:
            os._exit(0)


def _unblock_for_programs(subprocess: Any, signals: list[int]) -> None:
    """A decoder that the dataset starts must still obey terminate()."""
    execute = subprocess.Popen._execute_child

    def _execute_child(*args: Any, **kwargs: Any) -> Any:
        with _masked(signal.SIG_UNBLOCK, signals):
            return execute(*args, **kwargs)

    subprocess.Popen._execute_child = _execute_child
