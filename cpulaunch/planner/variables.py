"""Reads the user's own variables: which of them count, and which conflict."""

from __future__ import annotations

import os
import re

from cpulaunch.libraries import openmp_vendor
from cpulaunch.model import Note, Situation

# In torch the first wins.
THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
BINDING_VARIABLES = ("KMP_AFFINITY", "GOMP_CPU_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")
SPIN_VARIABLES = ("KMP_BLOCKTIME", "GOMP_SPINCOUNT", "OMP_WAIT_POLICY")


def users_value(situation: Situation, name: str) -> str | None:
    """A variable's value, unless it is empty, or a scheduler or an outer launcher set it."""
    if any(setter and name in setter.own_variables for setter in (situation.batch, situation.outer)):
        return None
    return situation.environ.get(name, "").strip() or None


def thread_count(situation: Situation, name: str) -> int | None:
    found = re.fullmatch(r"\+?0*([1-9]\d{0,4})( *,[\d, ]*)?", users_value(situation, name) or "", re.ASCII)
    return int(found[1]) if found else None


def users_threads(situation: Situation) -> int | None:
    return next(filter(None, (thread_count(situation, name) for name in THREAD_VARIABLES)), None)


def preloaded(situation: Situation) -> list[str]:
    return situation.environ.get("LD_PRELOAD", "").replace(":", " ").split()


def preloaded_allocator(situation: Situation) -> str | None:
    names = (re.match(r"lib(\w*malloc|hoard)", os.path.basename(path)) for path in preloaded(situation))
    return next((name[1] for name in names if name), None)


def preloaded_openmp(situation: Situation) -> str | None:
    return next(filter(None, map(openmp_vendor, preloaded(situation))), None)


def settings_set_by_variables(situation: Situation) -> set[str]:
    """The settings that the user's variables decide, and a profile therefore does not."""
    decided = {
        "threads": users_threads(situation),
        "affinity": any(users_value(situation, name) for name in BINDING_VARIABLES),
        "spin": any(users_value(situation, name) for name in SPIN_VARIABLES),
        "allocator": preloaded_allocator(situation),
        "omp": preloaded_openmp(situation),
    }
    return {name for name, value in decided.items() if value}


def thread_variables(situation: Situation, threads: int, by_flag: bool, notes: list[Note]) -> dict[str, str]:
    env = {}
    winner = next((name for name in THREAD_VARIABLES if thread_count(situation, name)), None)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        value, count = users_value(situation, name), thread_count(situation, name)
        env[name] = value if value and count and not by_flag else str(threads)
        if value and not count:
            notes.append(Note("conflict", f"{name}={value[:40]!r} is not a count; using {threads}", True))
        elif count and count != threads and (by_flag or name in THREAD_VARIABLES):
            wins = f"--threads {threads} wins" if by_flag else f"in torch, {winner}={threads} wins"
            notes.append(Note("conflict", f"{wins} over {name}={value}", True))
    return env
