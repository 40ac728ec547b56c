"""Keeps pinning to the compute threads, and moves DataLoader workers beside them.

Pinning is meant for one process with the planned number of threads. Everything else that inherits it
would pile onto the same few CPUs, so this takes it away from children, and from a script that chooses
another number of threads.
"""

from __future__ import annotations

import os
import sys

from . import inheritance, pulse
from .events import on_worker_start
from .imports import after_import, before_import
from .safety import guarded, is_main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BINDING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_UNPIN_SECONDS = 1.0


class _Placement:
    def __init__(self, config: dict[str, Any]) -> None:
        self.cpus, self.loader = set(config["cpus"]), set(config["loader"])
        self.own_cores, self.threads = config["own_cores"], config["threads"]
        self.automatic, self.ours = config["automatic"], config["ours"]
        self.unpinning = False

    def drop_binding(self) -> None:
        if any(name in os.environ for name in _BINDING):
            for name in _BINDING:
                os.environ.pop(name, None)

    def yield_to_script(self) -> None:
        """Before torch or numpy reads them: a thread count that the script or its wrapper has set wins."""
        kept = [name for name in _THREADS if name in self.ours and os.environ.get(name) == self.ours[name]]
        changed = [name for name in _THREADS if name in self.ours and name not in kept]
        if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(changed):
            for name in kept:
                del os.environ[name]
                del self.ours[name]
        theirs = any(os.environ.get(name) != self.ours.get(name) for name in _BINDING)
        resized = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(changed)
        if self.automatic and (resized or theirs or os.sched_getaffinity(0) != self.cpus):
            for name in _BINDING:
                if name in self.ours and os.environ.get(name) == self.ours.pop(name):
                    del os.environ[name]
            self.automatic = False

    def watch_torch(self, torch: Any) -> None:
        if not self.automatic:
            if any(name in os.environ for name in _BINDING):
                inheritance.protect(torch, self.cpus)
            return
        if not any(name in self.ours for name in _BINDING):
            return
        original = torch.set_num_threads

        def set_num_threads(count: int, /) -> None:
            original(count)
            if count != self.threads:
                guarded(self.unpin)()

        set_num_threads.__doc__ = original.__doc__
        torch.set_num_threads = set_num_threads
        if self.loader == self.cpus:
            iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
            inheritance.call_before(iterator, "__init__", self.unpin)

    def unpin(self) -> None:
        """From now on. OpenMP pins each thread as it creates it, so new ones are looked for."""
        if not self.unpinning:
            self.unpinning = True
            pulse.repeat(self.widen_threads)

    def widen_threads(self) -> float:
        whole = os.sched_getaffinity(os.getpid())
        for thread in map(int, os.listdir("/proc/self/task")):
            try:
                if len(whole) > 1 == len(os.sched_getaffinity(thread)):
                    os.sched_setaffinity(thread, whole)
            except OSError:
                continue  # it has ended
        return _UNPIN_SECONDS

    def place_worker(self, worker: int, workers: int) -> None:
        # More workers than spare CPUs would queue there, where under plain python they could use all.
        crowded = workers > len(self.loader) and not self.own_cores
        if os.sched_getaffinity(0) == self.cpus:  # otherwise the script has placed itself
            os.sched_setaffinity(0, self.cpus if crowded else self.loader)


def install(config: dict[str, Any]) -> None:
    placement = _Placement(config)
    on_worker_start(placement.place_worker)
    for module in ("numpy", "torch"):
        before_import(module, placement.yield_to_script)
    if is_main():
        after_import("torch", placement.watch_torch)
        os.register_at_fork(after_in_child=guarded(placement.drop_binding))
    elif "torch" not in sys.modules:
        placement.drop_binding()
