"""Keeps gloo's threads from getting in each other's way, and from aborting a rank that has finished."""

from __future__ import annotations

import atexit
import os
import time

from ..core.patching import patch
from ..core.safety import guarded, is_main
from ..core.torch_internals import NEW_PROCESS_GROUP
from . import local_store, without_gpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PAUSE_SECONDS, _PAUSES = 0.002, 500


def _threads() -> set[str]:
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()


def _wants_cpu(thread: str) -> bool:
    try:
        with open(f"/proc/self/task/{thread}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"R"
    except OSError:
        return False  # it has ended


def _switch_policy(old: int, new: int) -> bool:
    """Of the calling thread. A policy that the user chose stays, and a sandbox may refuse."""
    try:
        if os.sched_getscheduler(0) != old:
            return False
        os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:
        return False
    return True


class _Gloo:
    def __init__(self, take_turns: bool) -> None:
        self.take_turns = take_turns
        self.threads: set[str] = set()

    def wrap(self, inner: Any) -> Any:
        """gloo's socket thread polls a lock that the sending thread holds. If it wakes on the sender's CPU, it
        preempts the sender and spins out its time slice. Threads that inherit SCHED_BATCH do not preempt."""

        def new_group(*args: Any, **kwargs: Any) -> Any:
            before = _threads()
            switched = self.take_turns and _switch_policy(os.SCHED_OTHER, os.SCHED_BATCH)
            try:
                return inner(*args, **kwargs)
            finally:
                if switched:
                    _switch_policy(os.SCHED_BATCH, os.SCHED_OTHER)
                self.threads |= _threads() - before

        return new_group

    def wait_until_idle(self) -> None:
        """A gloo thread lets go of a collective's tensors after it has woken the script. That takes the GIL, and
        once Python is shutting down, asking for it aborts the process."""
        for _ in range(_PAUSES if self.threads else 0):
            time.sleep(_PAUSE_SECONDS)
            if not any(map(_wants_cpu, self.threads)):
                return


def install(config: dict[str, Any]) -> None:
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if one_node and config["own_ranks"]:
        local_store.install()
    if is_main():
        # Between nodes, a thread that waits for its turn would leave the network idle.
        gloo = _Gloo(config["single_thread"] and one_node)
        patch("gloo", NEW_PROCESS_GROUP, gloo.wrap)
        atexit.register(guarded(gloo.wait_until_idle))  # first in, so it runs after the script's own
        without_gpu.install()
