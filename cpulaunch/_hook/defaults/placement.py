"""Keeps pinning to the compute threads, and moves DataLoader workers beside them.

Pinning is meant for one process with the planned number of threads. Everything else that inherits it
would pile onto the same few CPUs, so this takes it away from children, and from a script that chooses
another number of threads.
"""

from __future__ import annotations

import os

from ..core.imports import after_import, before_import
from ..core.notices import notices
from ..core.patching import patch
from ..core.safety import address_space_is_limited, guarded, is_main, repeat
from ..core.steps import on_first_model, on_worker_start
from ..core.torch_internals import NEW_PROCESS_GROUP
from .contention import CHECK_SECONDS, Contention, unpin, unpin_doubles
from .threads import DECIDING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BINDING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# All that creates a process, or a thread outside OpenMP.
_STARTERS = (
    *(f"os:{name}" for name in ("system", "posix_spawn", "posix_spawnp", "execv", "execve")),
    "threading:Thread.start",
    "subprocess:Popen._execute_child",
    "multiprocessing.util:spawnv_passfds",
    NEW_PROCESS_GROUP,
)


def install(config: dict[str, Any]) -> None:
    placement = _Placement(config)
    on_worker_start(placement.place_worker)
    for module in ("numpy", "torch"):
        before_import(module, placement.decide_binding)
    after_import("torch", placement.keep_binding_to_torch)


def _drop_binding() -> None:
    for name in _BINDING:
        os.environ.pop(name, None)


class _Placement:
    def __init__(self, config: dict[str, Any]) -> None:
        self.cpus, self.loader = set(config["cpus"]), set(config["loader"])
        self.own_cores, self.threads = config["own_cores"], config["threads"]
        self.automatic, self.ours = config["automatic"], config["ours"]
        self.asked_for = config["pinned"] and not self.automatic
        self.adaptive_spin = config["adaptive_spin"]
        self.is_worker = False  # of a DataLoader, which computes on one thread

    def decide_binding(self) -> None:
        """Before OpenMP reads its variables. Pinning that nobody asked for ends where the script has its own idea."""
        resized = any(name in self.ours and os.environ.get(name) != self.ours[name] for name in DECIDING)
        theirs = any(os.environ.get(name) != self.ours.get(name) for name in _BINDING)
        moved = os.sched_getaffinity(0) != self.cpus
        if not is_main():
            _drop_binding()
        elif self.automatic and (resized or theirs or moved or address_space_is_limited()):
            for name in _BINDING:
                if name in self.ours and os.environ.get(name) == self.ours.pop(name):
                    del os.environ[name]
            self.automatic = False

    def keep_binding_to_torch(self, torch: Any) -> None:
        if not is_main():
            return
        os.register_at_fork(after_in_child=guarded(_drop_binding))
        bound = any(name in os.environ for name in _BINDING)
        if bound and not self.automatic:
            self._widen_for_children(torch)
        elif self.asked_for:
            text = "the threads are not pinned: a wrapper has loaded torch itself, or removed the OpenMP variables"
            on_first_model(lambda: notices.tell(text) if is_main() else None)
        if self.threads == 1 or address_space_is_limited():
            return  # what follows takes threads of our own
        if bound and (self.automatic or self.asked_for):
            os.register_at_fork(after_in_child=guarded(lambda: repeat(self._unpin_child)))
        if bound and self.asked_for:
            repeat(self._unpin_later_teams)
        pinned = bound and self.automatic
        spare_threads = max(len(self.cpus) - self.threads + 1, 1) if self.adaptive_spin else 0
        if not (pinned or spare_threads):
            return
        contention = Contention(pinned, spare_threads)
        repeat(contention.check)

        def unpin_other_counts(inner: Any) -> Any:
            def set_num_threads(*args: Any, **kwargs: Any) -> None:
                inner(*args, **kwargs)
                contention.never_pin = torch.get_num_threads() != self.threads

            return set_num_threads

        if pinned:
            patch("placement", "torch:set_num_threads", unpin_other_counts)

    def _unpin_later_teams(self) -> float:
        unpin_doubles(self.cpus)
        return CHECK_SECONDS

    def _unpin_child(self) -> float | None:
        """A fork inherits OpenMP's places, and would pin its team where its parent's and its siblings' are."""
        unpin(os.sched_getaffinity(os.getpid()))
        return None if self.is_worker else CHECK_SECONDS

    def _widen_for_children(self, torch: Any) -> None:
        """Under strict pinning the main thread has one CPU. What it starts gets the whole share instead."""
        torch.get_num_threads()  # Intel's and LLVM's runtimes read their variables and pin only on first use
        _drop_binding()  # so that a second runtime, or a child's, does not pin again
        pinned = os.sched_getaffinity(0)

        @guarded
        def widen() -> set[int] | None:
            mask = os.sched_getaffinity(0)
            if mask == self.cpus or (mask != pinned and len(mask) > 1):  # the script has placed itself
                return None
            os.sched_setaffinity(0, self.cpus)
            return mask

        def widened(inner: Any) -> Any:
            def start(*args: Any, **kwargs: Any) -> Any:
                mask = widen()
                try:
                    return inner(*args, **kwargs)
                finally:
                    if mask:
                        os.sched_setaffinity(0, mask)

            return start

        os.register_at_fork(after_in_child=widen)
        for target in _STARTERS:
            patch("placement", target, widened, optional=target.startswith("os:"))

    def place_worker(self, worker: int, workers: int) -> None:
        self.is_worker = True
        # More workers than spare CPUs would queue there, where under plain python they could use all.
        too_many = workers > len(self.loader) and not self.own_cores
        if os.sched_getaffinity(0) == self.cpus:  # otherwise the script has placed itself
            os.sched_setaffinity(0, self.cpus if too_many else self.loader)
