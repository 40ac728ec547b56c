"""What `tune` may try on this machine and script, and what it expects of each choice."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from cpulaunch.errors import UserError, nearest, shown
from cpulaunch.launch.job import Job
from cpulaunch.planner.features import IPEX_TORCH, MAX_AUTO_WORKERS, has_bf16
from cpulaunch.profile.file import field_name
from cpulaunch.settings import to_flags
from cpulaunch.settings.accelerations import FAST
from cpulaunch.trials.experiment import Subject
from cpulaunch.tune.belief import Prior

SEARCHED = (
    *FAST, "compile", "ipex", "bf16", "ddp", "threads", "sockets", "smt", "affinity", "omp", "spin",
    "allocator", "huge_pages", "workers", "prefetch", "persistent_workers", "loader_cores",
)  # fmt: skip
# Each of these decides how many cores compute, so a trial takes at most one of them.
SHARED_GROUPS = dict.fromkeys(("threads", "sockets", "ddp", "loader_cores"), "cores")
COMPILE_COST = 6.0
STARVED = 0.1


class Choice(NamedTuple):
    setting: str
    value: Any
    prior: Prior
    cost: float = 1.0  # Of its first trial, in ordinary trials.

    @property
    def group(self) -> str:
        return SHARED_GROUPS.get(self.setting, self.setting)

    @property
    def label(self) -> str:
        return " ".join(to_flags({self.setting: self.value}))


def _read_names(text: str, flag: str) -> set[str]:
    names: set[str] = set()
    for word in text.replace(",", " ").split():
        name = {"ranks": "ddp"}.get(field_name(word), field_name(word))
        if name not in (*SEARCHED, "fast"):
            close = nearest(name, SEARCHED)
            fix = f"did you mean {close}?" if close else f"use some of {', '.join(SEARCHED)}"
            raise UserError(f"{flag}: tune does not search {shown(word)}; {fix.replace('_', '-')}")
        names.update(FAST if name == "fast" else [name])
    return names


def allowed_settings(only: str | None, skip: str, precision: bool, ranks: bool) -> set[str]:
    allowed = set(SEARCHED) if only is None else _read_names(only, "--only")
    for name, flag, given in ("bf16", "--allow-precision", precision), ("ddp", "--allow-ranks", ranks):
        if name in allowed and not given:
            if only is not None:
                raise UserError(f"--only: {name} changes what the script computes; add {flag}")
            allowed.remove(name)
    return allowed - _read_names(skip, "--skip")


def _accelerations(job: Job, traits: Mapping[str, Any]) -> Iterator[Choice]:
    runtime = job.situation.runtime
    if traits["measure"] != "batches":
        yield Choice("fused_optimizer", True, Prior(0.08, 0.35))
    if traits.get("convolutions", True) or traits["measure"] == "batches":
        yield Choice("channels_last", True, Prior(0.12, 0.25))
    yield Choice("flush_denormals", True, Prior(0.0, 0.03))
    yield Choice("fast_mkl", True, Prior(0.15, 0.3))
    yield Choice("compile", True, Prior(0.0, 0.2), COMPILE_COST)
    if has_bf16(job.situation.machine):
        yield Choice("bf16", True, Prior(0.2, 0.4))
    has_ipex = any(os.path.isdir(f"{folder}/intel_extension_for_pytorch") for folder in runtime.site_dirs)
    if has_ipex and (runtime.torch_version or "").startswith(IPEX_TORCH + "."):
        yield Choice("ipex", True, Prior(0.05, 0.2), 2.0)


def _cores(job: Job) -> Iterator[Choice]:
    threads = job.plan.ranks[0].share.threads
    cores = job.situation.machine.cores_within(job.situation.grant.cpus)
    for count in dict.fromkeys(max(1, threads * quarters // 4) for quarters in (2, 3, 1)):
        # Few cores scale almost linearly; dozens are often more than a model can use.
        expected = math.log(count / threads) * (0.5 if threads <= 8 else 0.15)
        yield Choice("threads", count, Prior(expected, 0.22))
    sockets = [core.socket for core in cores]
    if len(set(sockets)) > 1:
        yield Choice("sockets", (max(sockets, key=sockets.count),), Prior(0.0, 0.3))
    for split in ("socket", "numa", "l3", 2, 4):
        if isinstance(split, str) or split <= len(cores):
            yield Choice("ddp", split, Prior(0.1, 0.3), 1.3)
    yield Choice("smt", True, Prior(-0.05, 0.15))


def _runtime(job: Job) -> Iterator[Choice]:
    for name in ("none", "compact", "scatter"):
        yield Choice("affinity", name, Prior(-0.01, 0.05))
    for name in ("gnu", "intel", "llvm"):
        yield Choice("omp", name, Prior(-0.01, 0.09))
    for spin in (0, 1, 200):
        yield Choice("spin", spin, Prior(-0.02, 0.07))
    for name in ("glibc", "tcmalloc", "jemalloc", "mimalloc"):
        yield Choice("allocator", name, Prior(-0.02, 0.09))
    yield Choice("huge_pages", False, Prior(-0.04, 0.06))


def _loader(job: Job, traits: Mapping[str, Any]) -> Iterator[Choice]:
    loader = traits.get("loader", {"workers": 0, "iterable": False})  # Unknown without the hook's timing.
    if loader is None:
        return
    share, workers = job.plan.ranks[0].share, loader["workers"]
    waiting = min(traits.get("waiting", STARVED), 0.8)
    room = -math.log(1 - waiting)  # The gain if no step ever waited for data.
    counts = (max(2, 2 * workers), min(len(share.cpus), MAX_AUTO_WORKERS), max(8, 4 * workers), workers // 2)
    for count in () if loader["iterable"] else dict.fromkeys(counts):
        if count > workers:
            fits = count <= len(share.cpus)
            yield Choice("workers", count, Prior(room / 3 if fits else -0.02, 0.04 + room / 3))
        elif count < workers:
            yield Choice("workers", count, Prior(-room / 3, 0.08))
    if workers:
        yield Choice("prefetch", 2 * max(1, loader["queued"] // workers), Prior(-0.01, 0.03))
        yield Choice("persistent_workers", True, Prior(0.0, 0.02 + room / 6))
        for count in dict.fromkeys((min(workers, share.threads // 2), max(1, share.threads // 8))):
            yield Choice("loader_cores", count, Prior(-0.02, 0.12))
    if workers and waiting >= STARVED:
        # Spinning threads and a full set of them take the CPU time that the workers lack.
        yield Choice("spin", 0, Prior(room / 6, 0.12))
        yield Choice("threads", max(1, share.threads // 2), Prior(0.0, 0.2))


def list_choices(subject: Subject, traits: Mapping[str, Any], allowed: Collection[str]) -> list[Choice]:
    """Those that can start here, and that change the plan in a way of their own."""
    job = subject.job
    offered = (*_accelerations(job, traits), *_cores(job), *_runtime(job), *_loader(job, traits))
    latest = {(choice.setting, choice.value): choice for choice in offered if choice.setting in allowed}
    plans = {subject.fingerprint({})}
    choices = []
    for choice in latest.values():
        values = {choice.setting: choice.value}
        try:
            plan = subject.fingerprint(values)
            if plan in plans or (choice.setting == "ddp" and len(subject.plan(values).plan.ranks) < 2):
                continue
        except UserError:
            continue
        plans.add(plan)
        choices.append(choice)
    return choices
