"""Chooses and tunes the allocator.

A training step frees and allocates the same tensors again. Left alone, an allocator hands them back to
the kernel, and the next step pays a page fault for every 4 KiB. Each choice keeps freed memory mapped; the
hook's memory guard gives it back when memory gets tight. All but jemalloc keep nothing until that guard
tells them to, so they are safe where the hook does not arrive.

`auto` is our tensor allocator, and never a malloc: one that keeps everything clears reused blocks for `calloc`,
so a large `numpy.zeros` that plain python never pays for could end the job.
"""

from __future__ import annotations

from typing import NamedTuple

from cpulaunch._hook.core.library import HOW_TO_BUILD
from cpulaunch._hook.defaults.tensor_allocator import users_choice
from cpulaunch.libraries import missing_library
from cpulaunch.model import Note, Situation
from cpulaunch.planner.features import release
from cpulaunch.planner.variables import preloaded_allocator, users_value
from cpulaunch.settings import Settings

# Aligned allocation leaves small chips beside each tensor. Cached, they keep freed tensors
# from merging, and the heap grows by half.
_GLIBC = {"tcache_count": 0, "mxfast": 0}
# The thresholds, and the older variable for each.
_GLIBC_VARIABLES = {
    "mmap_max": "MALLOC_MMAP_MAX_",
    "trim_threshold": "MALLOC_TRIM_THRESHOLD_",
    "top_pad": "MALLOC_TOP_PAD_",
    "mmap_threshold": "MALLOC_MMAP_THRESHOLD_",
}
_JEMALLOC = {"oversize_threshold": "0", "dirty_decay_ms": "30000", "muzzy_decay_ms": "0"}
_JEMALLOC_HUGE = {"thp": "always", "metadata_thp": "auto"}
_TCMALLOC = {"TCMALLOC_AGGRESSIVE_DECOMMIT": "true", "TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": str(1 << 40)}
_MIMALLOC = {"MIMALLOC_PURGE_DELAY": "0", "MIMALLOC_DECOMMIT_DELAY": "0"}  # one option, by two names
_MIMALLOC_HUGE = {"MIMALLOC_LARGE_OS_PAGES": "1"}


class Allocator(NamedTuple):
    name: str
    env: dict[str, str]
    preload: str | None
    reason: str
    knobs: tuple[str, ...] = ()  # the settings that the user has left to the hook


def plan_allocator(situation: Situation, settings: Settings, notes: list[Note]) -> Allocator:
    wanted, theirs, runtime = settings.allocator, preloaded_allocator(situation), situation.runtime
    if wanted == "system" or situation.machine.system != "linux":
        return Allocator("system", {}, None, "unchanged")
    if wanted != "jemalloc" and theirs != "jemalloc" and users_value(situation, "MALLOC_CONF"):
        notes.append(Note("inert", "MALLOC_CONF has no effect without jemalloc; add --allocator jemalloc", True))
    if wanted == "auto":
        if obstacle := _obstacle(situation, notes):
            return Allocator("system", {}, None, f"unchanged: {obstacle}")
        return Allocator("tensor", {}, None, "keeps freed tensors for the next step, and leaves malloc alone")
    if _torch_has_mimalloc(situation):
        text = f"--allocator {wanted} does not reach tensors: on aarch64, this torch has mimalloc built in"
        notes.append(Note("inert", text, True))
    if theirs and theirs != wanted:
        notes.append(Note("conflict", f"--allocator {wanted} wins over the {theirs} in your LD_PRELOAD", True))
    huge = settings.huge_pages and runtime.huge_pages != "never"
    if wanted == "glibc":
        if runtime.glibc is None:
            notes.append(Note("no-glibc", "the C library is not glibc, so its allocator stays as it is"))
            return Allocator("system", {}, None, "unchanged: not glibc")
        return _glibc(situation, runtime.glibc, huge, notes)
    if wanted != theirs and wanted not in runtime.libraries:
        raise missing_library("--allocator", wanted, runtime)
    knobs: tuple[str, ...]
    if wanted == "jemalloc":
        ours = ",".join(f"{key}:{value}" for key, value in {**_JEMALLOC, **(_JEMALLOC_HUGE if huge else {})}.items())
        users = users_value(situation, "MALLOC_CONF") or ""
        env = {"MALLOC_CONF": ",".join(filter(None, [ours, users]))}  # the last wins
        knobs = () if "muzzy_decay_ms" in users else ("muzzy_decay_ms",)
    else:
        preset = _TCMALLOC if wanted == "tcmalloc" else {**_MIMALLOC, **(_MIMALLOC_HUGE if huge else {})}
        env = {name: value for name, value in preset.items() if name not in situation.environ}
        knobs = ("decommit",) if "TCMALLOC_AGGRESSIVE_DECOMMIT" in env else ()
        knobs += ("purge_delay",) if _MIMALLOC.keys() <= env.keys() else ()
    return Allocator(wanted, env, None if wanted == theirs else runtime.libraries[wanted], "as asked", knobs)


def _obstacle(situation: Situation, notes: list[Note]) -> str | None:
    """Why the tensor allocator stays out."""
    if theirs := preloaded_allocator(situation):
        return f"{theirs} is in your LD_PRELOAD"
    if variable := users_choice(situation.environ):
        return f"you have set {variable}"
    if _torch_has_mimalloc(situation):
        return "this torch has mimalloc built in"
    if situation.grant.address_space_limited:
        text = "under `ulimit -v` no freed memory is kept; with room to spare, add --allocator glibc"
        notes.append(Note("address-space", text, True))
        return "the address space is limited"
    if not situation.runtime.tensor_allocator:
        text = f"the tensor allocator is not built, so no freed memory is kept; {HOW_TO_BUILD}"
        notes.append(Note("not-built", text, True))
        return "the tensor allocator is not built"
    return None


def _torch_has_mimalloc(situation: Situation) -> bool:
    version = situation.runtime.torch_version
    return "neon" in situation.machine.isa and version is not None and release(version) >= [2, 10]


def _is_theirs(situation: Situation, knob: str) -> bool:
    in_tunables = f"glibc.malloc.{knob}=" in situation.environ.get("GLIBC_TUNABLES", "")
    return in_tunables or users_value(situation, _GLIBC_VARIABLES.get(knob, "")) is not None


def _glibc(situation: Situation, version: tuple[int, ...], huge: bool, notes: list[Note]) -> Allocator:
    theirs = users_value(situation, "GLIBC_TUNABLES") or ""
    knobs = dict(_GLIBC)
    if huge and version >= (2, 35):
        knobs["hugetlb"] = 1
    elif huge and situation.runtime.huge_pages == "madvise":
        notes.append(Note("old-glibc", "glibc before 2.35 cannot ask for huge pages; --allocator jemalloc can"))
    set_by_user = {knob for knob in (*knobs, *_GLIBC_VARIABLES) if _is_theirs(situation, knob)}
    if set_by_user:
        notes.append(Note("conflict", f"your own malloc settings win over ours: {', '.join(sorted(set_by_user))}"))
    if "mmap_threshold" in set_by_user:
        set_by_user.add("mmap_max")  # which would make their threshold meaningless
    if "mmap_max" in set_by_user:
        set_by_user.add("mmap_threshold")
    ours = [f"glibc.malloc.{knob}={value}" for knob, value in knobs.items() if knob not in set_by_user]
    env = {"GLIBC_TUNABLES": ":".join(filter(None, [*ours, theirs]))} if version >= (2, 26) else {}
    reason = "tuned to keep freed tensors mapped, which saves page faults"
    return Allocator("glibc", env, None, reason, tuple(knob for knob in _GLIBC_VARIABLES if knob not in set_by_user))
