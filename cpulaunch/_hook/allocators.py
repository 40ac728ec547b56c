"""The controls of the allocator that this process has loaded."""

from __future__ import annotations

import ctypes
import os

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_MAPPINGS, _INT_MAX = 65536, 2**31 - 1
# glibc's defaults, with thresholds like those that it reaches by itself in a job with large blocks.
_RETURNING = {
    _M_MMAP_MAX: _MAPPINGS,
    _M_MMAP_THRESHOLD: 4 << 20,
    _M_TRIM_THRESHOLD: 8 << 20,
    _M_TOP_PAD: 128 << 10,
}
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
    def __init__(self, name: str, tuned: bool) -> None:
        """`tuned`: it is glibc's, the only one whose policy can change while it runs, and the policy is ours."""
        self._name, self._tuned = name, tuned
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

    def keep(self, largest: int) -> None:
        """Larger blocks get a mapping of their own, which grows without a copy and goes back when freed."""
        knobs = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: _INT_MAX, _M_TOP_PAD: 16 << 20}
        version = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2].split(".") if self._tuned else []
        if [int(part) for part in version[:2]] >= [2, 35]:  # older ones refuse thresholds over 32 MiB
            knobs.update({_M_MMAP_MAX: _MAPPINGS, _M_MMAP_THRESHOLD: min(largest, _INT_MAX)})
        self._set(knobs)

    def stop_keeping(self) -> None:
        self._set(_RETURNING)

    def _set(self, knobs: dict[int, int]) -> None:
        for knob, value in knobs.items() if self._tuned else ():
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
