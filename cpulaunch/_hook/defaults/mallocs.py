"""Makes the malloc that --allocator names keep freed memory, or stop keeping it."""

from __future__ import annotations

import os

_MALLOPT = {"trim_threshold": -1, "top_pad": -2, "mmap_threshold": -3, "mmap_max": -4}
_MAPPINGS, _INT_MAX = 65536, 2**31 - 1
# glibc's defaults, with thresholds like those that it reaches by itself in a job with large blocks.
_RETURNING = {"mmap_max": _MAPPINGS, "mmap_threshold": 4 << 20, "trim_threshold": 8 << 20, "top_pad": 128 << 10}
_TRIMMERS = {"glibc": "malloc_trim", "tcmalloc": "MallocExtension_ReleaseFreeMemory", "mimalloc": "mi_collect"}
_MI_OPTION_PURGE_DELAY, _MIMALLOC_DELAY_MS = 15, 30_000
_UNTIMED_RESERVE = 0.35  # of the limit: nothing can trim jemalloc while one long call holds the GIL
_SMALL_SIZES, _STOCK = range(24, 105, 16), 8000  # about as many of each size as a large step allocates; 7 MB in all


class Malloc:
    """The controls of the malloc that this process has loaded."""

    def __init__(self, name: str, knobs: list[str]) -> None:
        """`knobs` are the settings that the user has left to us."""
        import ctypes

        self.name, self._knobs = name, knobs
        self._library = ctypes.CDLL(None)
        self._trimmer = getattr(self._library, _TRIMMERS.get(name, "mallctl"), None)
        self._argument = ctypes.c_size_t(name == "mimalloc")  # its `force`; glibc's `pad`; jemalloc's length
        # jemalloc's trimmer takes more arguments than a timer can pass.
        self.timed_trim = None if name == "jemalloc" else self._trimmer
        self._keeps_large = False

    def obstacle(self) -> str | None:
        """Why trimming does not act."""
        if self.name == "mimalloc" and getattr(self._library, "mi_version", lambda: 300)() < 300:
            return "before version 3, mimalloc cannot be made to give back what it has kept"
        return None

    def trim(self) -> None:
        """Hands all freed pages back to the kernel."""
        if self._trimmer is not None:
            every_arena = (b"arena.4096.purge", None, None, None) if self.name == "jemalloc" else ()
            self._trimmer(*every_arena, self._argument)

    def keep(self, limit: int) -> None:
        """The largest blocks get a mapping of their own, which grows without a copy and goes back when freed."""
        values = {"mmap_max": 0, "trim_threshold": _INT_MAX, "top_pad": 16 << 20}
        version = (
            (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2].split(".") if self.name == "glibc" else []
        )
        if [int(part) for part in version[:2]] >= [2, 35]:  # older ones refuse thresholds over 32 MiB
            values.update(mmap_max=_MAPPINGS, mmap_threshold=min(limit // 8, _INT_MAX))
        self._set(values)
        if self.name == "tcmalloc":
            self._stop_tcmalloc_releasing()
        self._delay_mimalloc(_MIMALLOC_DELAY_MS)

    def _delay_mimalloc(self, milliseconds: int) -> None:
        import ctypes

        if "purge_delay" in self._knobs and hasattr(self._library, "mi_option_set"):
            self._library.mi_option_set(_MI_OPTION_PURGE_DELAY, ctypes.c_long(milliseconds))

    def _stop_tcmalloc_releasing(self) -> None:
        import ctypes

        if "decommit" in self._knobs and hasattr(self._library, "MallocExtension_SetNumericProperty"):
            self._library.MallocExtension_SetNumericProperty(b"tcmalloc.aggressive_memory_decommit", ctypes.c_size_t(0))
        # The C interface lacks this call. A build that hides the C++ one goes on releasing, slowly.
        instance = getattr(self._library, "_ZN15MallocExtension8instanceEv", None)
        set_rate = getattr(self._library, "_ZN22TCMallocImplementation20SetMemoryReleaseRateEd", None)
        if instance and set_rate and "TCMALLOC_RELEASE_RATE" not in os.environ:
            instance.restype = ctypes.c_void_p
            set_rate(ctypes.c_void_p(instance()), ctypes.c_double(0))

    def stay_local(self) -> None:
        """glibc unmaps each empty 64 MiB heap of a thread, unless the pad is as large."""
        self._set({"top_pad": 64 << 20})

    def stop_keeping(self) -> None:
        self._set(_RETURNING)
        self._delay_mimalloc(0)
        self.allow(0, 0)

    def allow(self, room: float, limit: float) -> None:
        """jemalloc purges a freed block of 8 MB or more at once, unless a stage of its decay is endless."""
        import ctypes

        keep = room > _UNTIMED_RESERVE * limit
        if "muzzy_decay_ms" in self._knobs and self._trimmer is not None and keep != self._keeps_large:
            self._keeps_large = keep
            value, size = ctypes.byref(ctypes.c_ssize_t(-keep)), ctypes.c_size_t(ctypes.sizeof(ctypes.c_ssize_t))
            self._trimmer(b"arena.0.muzzy_decay_ms", None, None, value, size)  # the main thread's arena

    def _set(self, values: dict[str, int]) -> None:
        for knob in values.keys() & self._knobs:
            self._library.mallopt(_MALLOPT[knob], values[knob])


def stock_small_chunks() -> None:
    """Stops glibc's heap from growing by a third beyond the tensors in it.

    Aligning a tensor leaves a small free chunk on either side. Once a small object has taken one, the freed tensor's
    place is too short for the next of its size. glibc hands out small chunks oldest first, so a stock of them goes
    before those.
    """
    import ctypes

    library = ctypes.CDLL(None)
    malloc, free = library.malloc, library.free
    malloc.restype, free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    # The second of each pair stays, so that the free ones cannot merge.
    for chunk, _ in [(malloc(size), malloc(size)) for size in _SMALL_SIZES for _ in range(_STOCK)]:
        free(chunk)
