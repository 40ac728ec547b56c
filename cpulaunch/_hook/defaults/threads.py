"""Decides between the planned thread count and the script's own.

A script sees our thread variables as set, and its own assignment or `setdefault` wins.

Config: `ours` (the thread variables that we set), `defaults` (whether nobody asked for their values), `cpus` (how
many they were planned for), `strict` (whether OpenMP pins the main thread), `ranks` (among how many the node's cores
are shared out already, or 0), `force` (--force-threads) and `quiet`.
"""

from __future__ import annotations

import _thread
import atexit
import json
import os
import sys

from .. import FEATURE_PREFIX
from ..core import torch_internals
from ..core.imports import after_import, before_import
from ..core.notices import notices
from ..core.patching import patch
from ..core.safety import guarded, is_main, say
from ..core.steps import on_backward, on_batch, on_step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DECIDING = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # torch's count follows these
# These share out the cores among their workers, but only where the variables are unset.
_POOLS = (
    "joblib._parallel_backends:ParallelBackendBase._prepare_worker_env",
    "distributed.nanny:_get_env_variables",
    "ray._private.utils:set_omp_num_threads_if_unset",
)
# These do so among ranks, and would divide our ranks' cores a second time.
_LIGHTNING = [f"lightning{dot}fabric.utilities.distributed:_set_num_threads_if_needed" for dot in "._"]
_ACCELERATE = "accelerate.state:PartialState.__init__"
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def install(config: dict[str, Any]) -> None:
    notices.quiet = config["quiet"]
    variables = _Variables(config)
    for module in ("numpy", "torch"):
        before_import(module, variables.settle)
    if config["force"]:
        after_import("torch", _force_count)


class _Variables:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._ours = config, config["ours"]
        if config["defaults"]:
            self._act_as_defaults()
        self._fit_mask()
        self._intact_at_start = not self._overridden()

    def _is_ours(self, name: object) -> bool:
        return type(name) is str and name in self._ours and self._ours[name] == os.environ.get(name)

    def _overridden(self) -> list[str]:
        return [name for name in DECIDING if name in self._ours and not self._is_ours(name)]

    def _withdraw(self) -> dict[str, str]:
        return {name: os.environ.pop(name) for name in self._ours if self._is_ours(name)}

    def settle(self) -> None:
        """Before torch or numpy reads them. Our MKL_NUM_THREADS would win over the script's OMP_NUM_THREADS."""
        if overridden := self._overridden():
            name = overridden[0]
            if self._intact_at_start and is_main() and name in os.environ:
                notices.tell(f"the script's {name}={os.environ[name]} wins over the planned {self._ours[name]}")
            self._withdraw()
            self._ours = {}
        elif not self._config["strict"]:
            self._fit_mask()

    def _fit_mask(self) -> None:
        """The job has bound this process to fewer CPUs, as mpirun and taskset do."""
        if sys.platform != "linux" or len(mask := os.sched_getaffinity(0)) >= self._config["cpus"]:
            return
        cores = len(set(map(_siblings, mask)))
        fewer = {name: str(cores) for name, count in self._ours.items() if self._is_ours(name) and int(count) > cores}
        self._ours.update(fewer)
        self._config["cpus"] = len(mask)
        os.environ.update({**fewer, FEATURE_PREFIX + "THREADS": json.dumps(self._config)})  # for its own children

    def _act_as_defaults(self) -> None:
        def setdefault(inner: Any) -> Any:
            def setdefault(environ: Any, key: Any, value: Any) -> Any:
                if environ is os.environ and self._is_ours(key):
                    environ[key] = value
                return inner(environ, key, value)

            return setdefault

        def without_ours(inner: Any) -> Any:
            def share_out(*args: Any, **kwargs: Any) -> Any:
                hidden = self._withdraw()
                try:
                    return inner(*args, **kwargs)
                finally:
                    if not any(name in os.environ for name in hidden):
                        os.environ.update(hidden)

            return share_out

        patch("threads", "os:_Environ.setdefault", setdefault)
        ranks = self._config["ranks"]
        counts = [os.environ.get(name, "") for name in _LOCAL_RANKS]
        jobs_own_rank = any(count.isdecimal() and int(count) > max(ranks, 1) for count in counts)
        for target in (*_POOLS, *(() if ranks else _LIGHTNING), *([_ACCELERATE] if jobs_own_rank else ())):
            patch("threads", target, without_ours, optional=True)
        # torchrun decides in its __main__, which cannot be patched. So its ranks take the count that it would give.
        if jobs_own_rank and "TORCHELASTIC_RUN_ID" in os.environ and self._is_ours("OMP_NUM_THREADS"):
            self._withdraw()
            os.environ["OMP_NUM_THREADS"] = "1"


def _siblings(cpu: int) -> str:
    try:
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings", encoding="ascii") as file:
            return file.read()
    except OSError:
        return str(cpu)


def _force_count(torch: Any) -> None:
    planned, set_threads = torch.get_num_threads(), torch_internals.resolve(torch_internals.SET_THREADS)
    main_thread, told = _thread.get_ident(), False

    def tell(text: str) -> None:
        nonlocal told
        if not told:
            told = True
            say(f"--force-threads: {text}")

    def wrap(inner: Any) -> Any:
        def set_num_threads(count: int) -> None:
            if not is_main() or type(count) is not int or count < 1:  # workers and pools must be able to drop to one
                inner(count)
            elif count != planned:
                tell(f"keeping {planned} threads, where the script asks for {count}")

        return set_num_threads

    def restore(*_: object, outcome: str = f"back to {planned}") -> None:
        """A library such as numba resizes the team through OpenMP itself. Each thread has a count of its own."""
        if _thread.get_ident() == main_thread and (count := torch.get_num_threads()) != planned and is_main():
            set_threads(planned)
            tell(f"a library has set {count} threads; {outcome}")

    patch("threads", "torch:set_num_threads", wrap)
    for on_event in (on_step, on_backward, on_batch):
        on_event(restore)
    atexit.register(guarded(restore), outcome="no batch or step followed, at which that would have been undone")
