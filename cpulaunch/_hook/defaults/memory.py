"""Makes the allocator keep freed memory, and gives that back before the job needs it for something else.

The limits are each cgroup's and the machine's own. Near one, the allocator stops keeping memory and is
trimmed whenever the process has grown. It is also trimmed before a fork, after which kept pages would
exist twice.
"""

from __future__ import annotations

import os
import time

from ..core.imports import before_first_import
from ..core.safety import guarded, repeat
from ..core.steps import on_first_model

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TIGHT, _RELAXED = 0.6, 0.5  # shares of a cgroup's limit
_TIGHT_WITHOUT_TIMER = 0.25  # nothing can trim jemalloc while one long call holds the GIL
_MACHINE_RESERVE = 0.25
_RELAX_AFTER_SECONDS = 30.0
_LARGEST_KEPT = 1 / 8  # of the limit
_GROWTH = 0.01  # of the limit, between two trims
_FILL_BYTES_PER_SECOND = 10e9  # decides how soon to check again
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0
# What the kernel cannot simply drop, in cgroup v2 and v1.
_HELD = ("anon", "shmem", "total_rss", "total_shmem")

_MALLOPT = {"trim_threshold": -1, "top_pad": -2, "mmap_threshold": -3, "mmap_max": -4}
_MAPPINGS, _INT_MAX = 65536, 2**31 - 1
# glibc's defaults, with thresholds like those that it reaches by itself in a job with large blocks.
_RETURNING = {"mmap_max": _MAPPINGS, "mmap_threshold": 4 << 20, "trim_threshold": 8 << 20, "top_pad": 128 << 10}
_TRIMMERS = {"glibc": "malloc_trim", "tcmalloc": "MallocExtension_ReleaseFreeMemory", "mimalloc": "mi_collect"}
_SMALL_SIZES, _STOCK = range(24, 105, 16), 8000  # about as many of each size as a large step allocates; 7 MB in all
_CLOCK_MONOTONIC, _SIGEV_THREAD = 1, 2


class Allocator:
    """The controls of the allocator that this process has loaded."""

    def __init__(self, name: str, knobs: list[str]) -> None:
        """`knobs` are the settings that the user has left to us."""
        import ctypes

        self.name, self._knobs = name, knobs
        self._library = ctypes.CDLL(None)
        self._trimmer = getattr(self._library, _TRIMMERS.get(name, "mallctl"), None)
        self._argument = ctypes.c_size_t(name == "mimalloc")  # its `force`; glibc's `pad`; jemalloc's length
        self.timer: Any = None
        self._keeps_large = False

    def trim(self) -> None:
        """Hands all freed pages back to the kernel."""
        if self._trimmer is not None:
            every_arena = (b"arena.4096.purge", None, None, None) if self.name == "jemalloc" else ()
            self._trimmer(*every_arena, self._argument)

    def keep(self, largest: int) -> None:
        """Larger blocks get a mapping of their own, which grows without a copy and goes back when freed."""
        values = {"mmap_max": 0, "trim_threshold": _INT_MAX, "top_pad": 16 << 20}
        version = (
            (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2].split(".") if self.name == "glibc" else []
        )
        if [int(part) for part in version[:2]] >= [2, 35]:  # older ones refuse thresholds over 32 MiB
            values.update(mmap_max=_MAPPINGS, mmap_threshold=min(largest, _INT_MAX))
        self._set(values)
        if self.name == "tcmalloc":
            self._stop_tcmalloc_releasing()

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

    def keep_thread_heaps(self) -> None:
        """glibc unmaps each empty 64 MiB heap of a thread, unless the pad is as large."""
        self._set({"top_pad": 64 << 20})

    def stop_keeping(self) -> None:
        self._set(_RETURNING)
        self.keep_large_blocks(False)

    def keep_large_blocks(self, keep: bool) -> None:
        """jemalloc purges a freed block of 8 MB or more at once, unless a stage of its decay is endless."""
        import ctypes

        if "muzzy_decay_ms" in self._knobs and self._trimmer is not None and keep != self._keeps_large:
            self._keeps_large = keep
            value, size = ctypes.byref(ctypes.c_ssize_t(-keep)), ctypes.c_size_t(ctypes.sizeof(ctypes.c_ssize_t))
            self._trimmer(b"arena.0.muzzy_decay_ms", None, None, value, size)  # the main thread's arena

    def _set(self, values: dict[str, int]) -> None:
        for knob in values.keys() & self._knobs:
            self._library.mallopt(_MALLOPT[knob], values[knob])

    def trim_unless_called_within(self, seconds: float) -> None:
        """Sets a timer of the C library, whose thread calls the trimmer without needing Python."""
        import ctypes
        import struct

        if self.name == "jemalloc" or self._trimmer is None or not hasattr(self._library, "timer_create"):
            return
        if self.timer is None:
            timer, function = ctypes.c_void_p(), ctypes.cast(self._trimmer, ctypes.c_void_p).value
            sigevent = struct.pack("NiiP64x", self._argument.value, 0, _SIGEV_THREAD, function)
            if self._library.timer_create(_CLOCK_MONOTONIC, sigevent, ctypes.byref(timer)):
                return
            self.timer = timer
        self._library.timer_settime(self.timer, 0, struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9), 10**9)), None)


def _stock_small_chunks() -> None:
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


def _numbers(path: str) -> dict[str, int]:
    with open(path, "rb") as file:
        rows = [line.split() for line in file.read().splitlines()]
    return {row[0].decode().rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _resident() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class _Guard:
    def __init__(self, allocator: Allocator, limits: list[tuple[int, str]]) -> None:
        self.allocator = allocator
        self.limits = [(limit, path) for limit, path in limits if not path or os.access(path, os.R_OK)]
        self.tight_at: float | None = None
        self.resident_after_trim = 0

    def keep(self) -> None:
        smallest = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(size for size, _ in self.limits)])
        self.allocator.keep(int(smallest * _LARGEST_KEPT))

    def room(self, share: float = _TIGHT) -> tuple[float, float]:
        """The bytes left until memory is tight, and the size of the limit that is nearest."""
        machine = _numbers("/proc/meminfo")
        total = 1024 * machine["MemTotal"]
        rooms = [(1024 * machine.get("MemAvailable", machine["MemFree"]) - _MACHINE_RESERVE * total, total)]
        for limit, path in self.limits:
            used = _numbers(path) if path else {"anon": _resident()}
            rooms.append((share * limit - sum(used.get(name, 0) for name in _HELD), limit))
        return min(rooms)

    def check(self) -> float:
        room, limit = self.room()
        now = time.monotonic()
        if room < 0:
            if self.tight_at is None:
                self.allocator.stop_keeping()
                self.resident_after_trim = 0
            self.tight_at = now
            resident = _resident()
            self.resident_after_trim = min(self.resident_after_trim, resident)
            if resident > self.resident_after_trim + _GROWTH * limit:
                self.allocator.trim()
                self.resident_after_trim = _resident()
        elif self.tight_at is not None:
            self.resident_after_trim = 0
            if room > (_TIGHT - _RELAXED) * limit and now - self.tight_at > _RELAX_AFTER_SECONDS:
                self.keep()
                self.tight_at = None
        if self.allocator.name == "jemalloc":
            self.allocator.keep_large_blocks(self.room(_TIGHT_WITHOUT_TIMER)[0] > 0)
        left = room + _MACHINE_RESERVE * limit
        seconds = min(max(left / _FILL_BYTES_PER_SECOND, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        # One long call that holds the GIL, like a large unpickling, would keep this thread from its turn.
        self.allocator.trim_unless_called_within(4 * seconds)
        return seconds

    def check_or_give_up(self) -> float:
        try:
            return self.check()
        except Exception:
            self.allocator.stop_keeping()  # unguarded, kept memory could end the job
            raise

    def in_child(self) -> None:
        self.allocator.timer = None  # a fork has none of its parent's timers
        repeat(self.check_or_give_up)


def install(config: dict[str, Any]) -> None:
    name, knobs, limits = config["allocator"], config["knobs"], config["limits"]

    def start() -> None:
        guard = _Guard(Allocator(name, knobs), limits)
        guard.keep()
        os.register_at_fork(before=guarded(guard.allocator.trim), after_in_child=guarded(guard.in_child))
        repeat(guard.check_or_give_up)

    if name == "glibc":
        on_first_model(_stock_small_chunks)
    if name in ("glibc", "tcmalloc"):  # they keep nothing until told to, so a Python without tensors is left alone
        before_first_import(["numpy", "torch"], start)
    else:
        start()
