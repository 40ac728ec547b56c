"""Flushes denormal numbers to zero in every compute thread.

torch sets the mode for the calling thread alone, and a new thread inherits its creator's. So it is set
as torch is imported, which is before OpenMP has started its threads.
"""

from __future__ import annotations

import os
import sys

from ..core.imports import after_import, before_import
from ..core.notices import notices
from ..core.steps import on_step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FENV_BYTES = 256  # more than fenv_t takes on any platform
_earlier_runtimes: list[Any] = []


def install() -> None:
    before_import("torch", _look_for_earlier_threads)
    after_import("torch", _flush)


def _flush(torch: Any) -> None:
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        # NumPy measures these at their first use, and warns if denormals are gone by then.
        numpy.finfo("float32"), numpy.finfo("float64")
    if not torch.set_flush_denormal(True):
        notices.tell("--flush-denormals: torch cannot do that on this CPU")
    elif _earlier_runtimes:
        _catch_up(_earlier_runtimes.pop())


def _look_for_earlier_threads() -> None:
    """A library that came before torch may have started the OpenMP threads that torch will use."""
    import ctypes

    if sys.platform != "linux":
        return
    try:
        # Intel's and LLVM's runtimes hand the mode to their threads themselves.
        runtime = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    _earlier_runtimes.append(runtime)


def _catch_up(runtime: Any) -> None:
    import ctypes

    # Not before the first step: a process that forks after it has started GNU's threads can hang.
    def share_the_mode(optimizer: object) -> None:
        unsubscribe()
        libm = ctypes.CDLL("libm.so.6")
        mode = ctypes.create_string_buffer(_FENV_BYTES)
        libm.fegetenv(mode)
        runtime.GOMP_parallel(libm.fesetenv, mode, 0, 0)

    unsubscribe = on_step(share_the_mode)
