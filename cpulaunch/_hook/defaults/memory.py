"""Makes the allocator keep freed memory, and gives that back before the job needs it for something else.

The limits are each cgroup's and the machine's own. Near one, the allocator stops keeping memory and is
trimmed whenever the process has grown. It is also trimmed before a fork, after which kept pages would
exist twice.
"""

from __future__ import annotations

import os
import time

from ..core.imports import after_import, before_first_import
from ..core.notices import notices
from ..core.safety import guarded, is_main, repeat
from ..core.steps import on_first_model
from .mallocs import Malloc, stock_small_chunks
from .tensor_allocator import TensorAllocator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CRITICAL, _TIGHT, _RELAXED = 0.8, 0.6, 0.5  # shares of a cgroup's limit
_MACHINE_RESERVE = 0.25
_RELAX_AFTER_SECONDS = 30.0
_GROWTH = 0.01  # of the limit, between two trims
_FILL_BYTES_PER_SECOND = 10e9  # decides how soon to check again
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0
# What the kernel cannot simply drop, in cgroup v2 and v1.
_HELD = ("anon", "shmem", "total_rss", "total_shmem")
_CLOCK_MONOTONIC, _SIGEV_THREAD = 1, 2

_allocator: Malloc | TensorAllocator | None = None


def trim() -> None:
    """Gives back what is kept, for other threads to use. tcmalloc has one heap for all of them anyway."""
    if _allocator and _allocator.name != "tcmalloc":
        _allocator.trim()


def stay_local() -> None:
    """The calling thread is bound to one NUMA node, and should keep and reuse pages of its own."""
    if _allocator:
        _allocator.stay_local()


def _numbers(path: str) -> dict[str, int]:
    with open(path, "rb") as file:
        rows = [line.split() for line in file.read().splitlines()]
    return {row[0].decode().rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _resident() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class _Timer:
    """A timer of the C library, whose thread calls `function(1)` without needing Python."""

    def __init__(self, function: Any) -> None:
        import ctypes
        import struct

        process = ctypes.CDLL(None)
        self._library = process if hasattr(process, "timer_create") else ctypes.CDLL("librt.so.1")  # before glibc 2.34
        self._timer, self._times = ctypes.c_void_p(), struct.Struct("4l")
        sigevent = struct.pack("NiiP64x", 1, 0, _SIGEV_THREAD, ctypes.cast(function, ctypes.c_void_p).value)
        if self._library.timer_create(_CLOCK_MONOTONIC, sigevent, ctypes.byref(self._timer)):
            raise OSError("timer_create was refused")

    def set(self, seconds: float) -> None:
        self._library.timer_settime(self._timer, 0, self._times.pack(0, 0, *divmod(int(seconds * 1e9), 10**9)), None)


class _Guard:
    def __init__(self, allocator: Malloc | TensorAllocator, limits: list[tuple[int, str]]) -> None:
        self.allocator = allocator
        self.limits = [(limit, path) for limit, path in limits if not path or os.access(path, os.R_OK)]
        self.tight_at: float | None = None
        self.resident_after_trim = 0
        self.timer: _Timer | None = None

    def start(self) -> None:
        """Also in a forked child, which has none of its parent's threads and timers."""
        self.timer = self.tight_at = None
        try:
            self.keep()
            self.allocator.allow(*self.room())
            repeat(self.check_or_give_up)
        except Exception:
            self.allocator.stop_keeping()
            raise

    def keep(self) -> None:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.allocator.keep(min([machine, *(size for size, _ in self.limits)]))

    def room(self) -> tuple[float, float]:
        """The bytes left until memory is tight, and the size of the limit that is nearest."""
        machine = _numbers("/proc/meminfo")
        total = 1024 * machine["MemTotal"]
        rooms = [(1024 * machine.get("MemAvailable", machine["MemFree"]) - _MACHINE_RESERVE * total, total)]
        for limit, path in self.limits:
            used = _numbers(path) if path else {"anon": _resident()}
            rooms.append((_TIGHT * limit - sum(used.get(name, 0) for name in _HELD), limit))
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
                if self.allocator.name == "tensor" and room < (_TIGHT - _CRITICAL) * limit:
                    Malloc("glibc", []).trim()  # it has the tensors now, and fragments badly when shapes change
                self.resident_after_trim = _resident()
        elif self.tight_at is not None:
            self.resident_after_trim = 0
            if room > (_TIGHT - _RELAXED) * limit and now - self.tight_at > _RELAX_AFTER_SECONDS:
                self.keep()
                self.tight_at = None
        self.allocator.allow(room, limit)
        left = room + _MACHINE_RESERVE * limit
        seconds = min(max(left / _FILL_BYTES_PER_SECOND, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        # One long call that holds the GIL, like a large unpickling, would keep this thread from its turn.
        if self.allocator.timed_trim:
            self.timer = self.timer or _Timer(self.allocator.timed_trim)
            self.timer.set(3 * seconds)
        return seconds

    def check_or_give_up(self) -> float:
        try:
            return self.check()
        except Exception:
            self.allocator.stop_keeping()  # unguarded, kept memory could end the job
            raise


def _guard(allocator: Malloc | TensorAllocator, limits: list[tuple[int, str]]) -> None:
    global _allocator
    _allocator, guard = allocator, _Guard(allocator, limits)
    os.register_at_fork(before=guarded(allocator.trim), after_in_child=guarded(guard.start))
    guard.start()


def _install_for_tensors(config: dict[str, Any]) -> None:
    allocator = TensorAllocator()

    def start(torch: Any) -> None:
        if not (obstacle := allocator.obstacle(torch)):
            allocator.keep_objects()
            _guard(allocator, config["limits"])
        elif is_main():
            notices.tell(f"the tensor allocator is off: {obstacle}")

    before_first_import(["torch"], lambda: allocator.load(config["huge_pages"]))
    after_import("torch", start)


def install(config: dict[str, Any]) -> None:
    name = config["allocator"]
    if name == "tensor":
        _install_for_tensors(config)
        return

    def start() -> None:
        malloc = Malloc(name, config["knobs"])
        _guard(malloc, config["limits"])
        if (obstacle := malloc.obstacle()) and is_main():
            notices.tell(f"{obstacle}; near a memory limit, use --allocator auto")

    if name == "glibc":
        on_first_model(stock_small_chunks)
    if name == "jemalloc":
        start()
    else:  # they keep nothing until told to, so a Python without tensors is left alone
        before_first_import(["numpy", "torch"], start)
