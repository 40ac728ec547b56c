"""Divides a node into slots of equal size, each for one run of a sweep at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.model import Core, Situation
from cpulaunch.planner.cores import group_by, names_cpus, select_cpus
from cpulaunch.planner.placement import thread_cap, working_cores
from cpulaunch.planner.variables import users_threads
from cpulaunch.settings import Settings

# The part of a run that more cores do not shorten: imports, Python, loading data, small operators.
_SERIAL_SHARE = 0.35


class Slots(NamedTuple):
    cores: int  # of each
    # For each slot. None where a quota or a scheduler grants a number of CPUs, and does not say which.
    cpus: tuple[tuple[int, ...] | None, ...]
    reason: str


def plan_slots(situation: Situation, settings: Settings, runs: int, size: int | None, at_once: int = 0) -> Slots:
    """Without a `size`, the one that ends `runs` soonest, of which memory allows `at_once`."""
    granted = select_cpus(situation.machine, situation.grant.cpus, settings)
    cores = working_cores(situation.machine.cores_within(granted), settings, [])
    cap = thread_cap(situation, 1)
    room = min(len(cores), cap.threads) if cap else len(cores)

    def of_size(size: int) -> list[tuple[int, ...] | None]:
        if room < len(cores) and not names_cpus(settings):
            return [None] * (room // size)
        groups = _within_domains(cores, size)[: room // size]
        return [tuple(sorted(cpu for core in group for cpu in core.cpus)) for group in groups]

    def duration(size: int) -> float:
        waves = math.ceil(runs / min(len(of_size(size)), at_once or room))
        return waves * (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / max(size - settings.loader_cores, 1))

    reason = "as asked"
    if size is None and (threads := settings.threads or users_threads(situation)):
        per_core = len(cores[0].cpus) if settings.smt else 1
        size = min(math.ceil(threads / per_core) + settings.loader_cores, room)
        reason = f"for the {counted(threads, 'thread')} of {'--threads' if settings.threads else 'your variables'}"
    elif size is None:
        size = min(range(min(settings.loader_cores + 1, room), room + 1), key=duration)
        reason = f"likely the quickest for {counted(runs, 'run')}" + f", {at_once} at a time" * (
            0 < at_once < min(runs, room)
        )
    if size > room:
        limit = cap.reason if cap and room < len(cores) else f"this job has {counted(room, 'core')} on this node"
        raise UserError(f"--cores-per-run {size} does not fit: {limit}; use {room} or fewer")
    return Slots(size, tuple(of_size(size)), reason)


def _within_domains(cores: Sequence[Core], size: int) -> list[list[Core]]:
    """Only an L3, node or socket that is too small for one slot joins its neighbours. Slots take turns among them."""
    rows: list[list[list[Core]]] = []
    for domain in ("l3", "numa", "socket", None):
        # With sub-NUMA clustering, one L3 spans several nodes.
        parts = group_by(cores, "numa") if domain == "l3" else [list(cores)]
        groups = [group for part in parts for group in (group_by(part, domain) if domain else [part])]
        rows += [[group[end - size : end] for end in range(size, len(group) + 1, size)] for group in groups]
        cores = [core for group in groups if len(group) < size for core in group]
    return [slot for turn in zip_longest(*rows) for slot in turn if slot]
