"""The controls of the allocator that this process has loaded."""

from __future__ import annotations

import ctypes
import os

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
# glibc's defaults, with the thresholds that it reaches by itself in a job with large blocks.
_RETURNING = {
    _M_MMAP_MAX: 65536,
    _M_MMAP_THRESHOLD: 4 << 20,
    _M_TRIM_THRESHOLD: 8 << 20,
    _M_TOP_PAD: 128 << 10,
}
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 16 << 20}
_TRIMMERS = {
    "glibc": "malloc_trim",
    "tcmalloc": "MallocExtension_ReleaseFreeMemory",
    "mimalloc": "mi_collect",
}
_CLOCK_MONOTONIC, _SIGEV_THREAD = 1, 2


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_size_t),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 64),
    )


class Allocator:
    def __init__(self, name: str) -> None:
        self._name = name
        self._library = ctypes.CDLL(None)
        self._trimmer = getattr(self._library, _TRIMMERS.get(name, "mallctl"), None)
        self._argument = int(name == "mimalloc")  # its `force`; glibc's `pad`
        self._timer: ctypes.c_void_p | None = None

    def trim(self) -> None:
        """Hands all freed pages back to the kernel."""
        if self._trimmer is None:
            return
        if self._name == "jemalloc":
            self._trimmer(b"arena.4096.purge", None, None, None, ctypes.c_size_t(0))  # 4096 means all
        else:
            self._trimmer(ctypes.c_size_t(self._argument))

    def keep(self, keeping: bool) -> None:
        """Only glibc can change its policy while it runs."""
        ours = (
            "glibc.malloc.mmap_max=0" in os.environ.get("GLIBC_TUNABLES", "")
            or "MALLOC_MMAP_MAX_" in os.environ
        )
        if self._name == "glibc" and ours:
            for knob, value in (_KEEPING if keeping else _RETURNING).items():
                self._library.mallopt(knob, value)

    def trim_unless_called_within(self, seconds: float) -> None:
        """Sets a timer of the C library, whose thread calls the trimmer without needing Python."""
        if self._name == "jemalloc" or self._trimmer is None or not hasattr(self._library, "timer_create"):
            return
        if self._timer is None:
            timer, function = ctypes.c_void_p(), ctypes.cast(self._trimmer, ctypes.c_void_p)
            event = _SigEvent(value=self._argument, notify=_SIGEV_THREAD, function=function)
            if self._library.timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
                return
            self._timer = timer
        interval = divmod(int(seconds * 1e9), 10**9)
        self._library.timer_settime(self._timer, 0, (ctypes.c_long * 4)(0, 0, *interval), None)

    def forget_timer(self) -> None:
        """A forked child has none of its parent's timers."""
        self._timer = None
