"""Under strict pinning the main thread has one CPU. This gives what it starts the whole share instead."""

from __future__ import annotations

import functools
import os

from .imports import after_import
from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

BINDING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# All that creates a process, or a thread outside OpenMP.
_STARTERS = {
    "os": ("system", "posix_spawn", "posix_spawnp", "execv", "execve"),
    "threading": ("Thread.start",),
    "subprocess": ("Popen._execute_child",),
    "multiprocessing.util": ("spawnv_passfds",),
    "torch.distributed.distributed_c10d": ("_new_process_group_helper",),
}


def protect(torch: Any, cpus: set[int]) -> None:
    # Intel's and LLVM's runtimes read their variables and pin the main thread only on first use.
    torch.get_num_threads()
    for name in BINDING:
        os.environ.pop(name, None)  # so that a second runtime, or a child's, does not pin again
    pinned = os.sched_getaffinity(0)

    @guarded
    def widen() -> set[int] | None:
        mask = os.sched_getaffinity(0)
        if mask == cpus or (mask != pinned and len(mask) > 1):  # the script has placed itself
            return None
        os.sched_setaffinity(0, cpus)
        return mask

    def widened(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            mask = widen()
            try:
                return original(*args, **kwargs)
            finally:
                if mask:
                    os.sched_setaffinity(0, mask)

        return wrapper

    def wrap(module: Any) -> None:
        for path in _STARTERS[module.__name__]:
            owner, _, name = path.rpartition(".")
            holder = getattr(module, owner) if owner else module
            if hasattr(holder, name):
                setattr(holder, name, widened(getattr(holder, name)))

    os.register_at_fork(after_in_child=widen)
    for module in _STARTERS:
        after_import(module, wrap)
