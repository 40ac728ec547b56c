"""Keeps pinning to the compute threads, and moves DataLoader workers beside them.

Pinning is meant for one process with the planned number of threads. Everything else that inherits it
would pile onto the same few CPUs, so this takes it away from children, and from a script that chooses
another number of threads.
"""

from __future__ import annotations

import os
import sys

from . import inheritance, pulse
from .crowding import Crowding
from .events import on_worker_start
from .imports import after_import, before_import
from .inheritance import BINDING
from .safety import guarded, is_main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class _Placement:
    def __init__(self, config: dict[str, Any]) -> None:
        self.cpus, self.loader = set(config["cpus"]), set(config["loader"])
        self.own_cores, self.threads = config["own_cores"], config["threads"]
        self.automatic, self.ours = config["automatic"], config["ours"]
        self.adaptive_spin = config["adaptive_spin"]

    def drop_binding(self) -> None:
        for name in BINDING:
            os.environ.pop(name, None)

    def yield_to_script(self) -> None:
        """Before torch or numpy reads them: a thread count that the script or its wrapper has set wins."""
        kept = [name for name in _THREADS if name in self.ours and os.environ.get(name) == self.ours[name]]
        resized = any(name in self.ours and name not in kept for name in _THREADS[:2])
        for name in kept if resized else ():
            del os.environ[name], self.ours[name]
        theirs = any(os.environ.get(name) != self.ours.get(name) for name in BINDING)
        if self.automatic and (resized or theirs or os.sched_getaffinity(0) != self.cpus):
            for name in BINDING:
                if name in self.ours and os.environ.get(name) == self.ours.pop(name):
                    del os.environ[name]
            self.automatic = False

    def watch_torch(self, torch: Any) -> None:
        bound = any(name in os.environ for name in BINDING)
        if bound and not self.automatic:
            inheritance.protect(torch, self.cpus)
        pinned = bound and self.automatic
        spare_threads = max(len(self.cpus) - self.threads + 1, 1) if self.adaptive_spin else 0
        if self.threads == 1 or not (pinned or spare_threads):
            return
        crowding = Crowding(pinned, spare_threads)
        pulse.repeat(crowding.look)
        if pinned:
            original = torch.set_num_threads

            def set_num_threads(count: int, /) -> None:
                original(count)
                crowding.never_pin = torch.get_num_threads() != self.threads

            set_num_threads.__doc__ = original.__doc__
            torch.set_num_threads = set_num_threads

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
