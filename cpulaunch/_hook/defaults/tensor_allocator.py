"""Loads native/allocator.c ahead of torch, and checks that torch calls it."""

from __future__ import annotations

import os
import time

from ..core.library import FOLDER
from ..core.safety import address_space_is_limited

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LIBRARY = os.path.join(FOLDER, "allocator.so")
# Whoever sets one of these has a plan for the tensors' memory, which only malloc would follow.
_THEIRS = {
    **{f"MALLOC_{name}_": "" for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX", "TOP_PAD", "PERTURB")},
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.",
    "LD_PRELOAD": "malloc",
}
_DECAY_SECONDS = 15.0
_PAUSE_SECONDS = 5.0  # after the allowance ran out; switching back and forth would be slower than either


def users_choice(environ: Any) -> str | None:
    """The variable by which the job has chosen how tensors are allocated."""
    return next((name for name, part in _THEIRS.items() if environ.get(name) and part in environ[name]), None)


class TensorAllocator:
    name = "tensor"

    def __init__(self) -> None:
        self._obstacle: str | None = None
        self._keeping = self._allowed = False
        self._paused_until, self._decayed_at = 0.0, time.monotonic()

    def load(self, huge_pages: bool) -> None:
        """Call it before torch is imported. The library passes every call on to torch until `allow`."""
        import ctypes

        if variable := users_choice(os.environ):
            self._obstacle = f"the job sets {variable}"
        elif address_space_is_limited():
            self._obstacle = "the address space is limited"
        else:
            try:
                self._library = library = ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)
            except OSError as error:
                self._obstacle = str(error)
                return
            library.cpulaunch_prepare(huge_pages)
            self.trim, self.timed_trim = library.cpulaunch_trim, library.cpulaunch_trim_if_unwatched
            self.keep_objects = library.cpulaunch_keep_objects
            self.stay_local, self._allow = library.cpulaunch_stay_local, library.cpulaunch_allow
            self._allow.argtypes, self._allow.restype = [ctypes.c_int64], ctypes.c_int64
            self._calls = (ctypes.c_int64 * 2).in_dll(library, "cpulaunch_calls")

    def obstacle(self, torch: Any) -> str | None:
        """Why it must stay off. A torch that came here to allocate but not to free would crash on our blocks."""
        if self._obstacle:
            return self._obstacle
        before = list(self._calls)
        torch.UntypedStorage(1, device="cpu")
        if any(now == then for now, then in zip(self._calls, before)):
            return "this torch does not call it, or its libraries were loaded earlier"
        return None

    def keep(self, limit: int) -> None:
        self._keeping = True

    def stop_keeping(self) -> None:
        self._keeping = self._allowed = False
        self._allow(0)

    def allow(self, room: float, limit: float) -> None:
        now = time.monotonic()
        wanted = int(room) if self._keeping and now >= self._paused_until else 0
        was_allowed, self._allowed = self._allowed, wanted > 0
        if self._allow(wanted) <= 0 and was_allowed:
            self._paused_until, self._allowed = now + _PAUSE_SECONDS, False
            self._allow(0)
        if now - self._decayed_at > _DECAY_SECONDS:
            self._decayed_at = now
            self._library.cpulaunch_decay()
