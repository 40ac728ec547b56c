"""What `tune` may try on this machine and script, the most promising first."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from cpulaunch.errors import UserError, nearest, shown
from cpulaunch.launch.job import Job
from cpulaunch.planner.features import IPEX_TORCH, MAX_AUTO_WORKERS, has_bf16
from cpulaunch.profile.file import field_name
from cpulaunch.settings import to_flags
from cpulaunch.settings.accelerations import FAST
from cpulaunch.trials.experiment import Experiment, Values
from cpulaunch.tune.fidelity import LOADING, PRECISION

# As a setting of the search, "fast" stands for those parts of --fast that have no flag.
FAST_PARTS = ("fast", *FAST)
_OTHERS = (
    "compile", "ipex", "split", "ddp", "threads", "sockets", "smt", "affinity", "omp", "spin",
    "allocator", "huge_pages", "loader_cores",
)  # fmt: skip
SEARCHED = (*FAST_PARTS, *_OTHERS, *PRECISION, *LOADING)
# Each of these decides which cores compute, so a launch takes at most one of them.
_CORES = ("threads", "sockets", "split", "ddp", "loader_cores")
# The layers that a part of --fast acts on, by their class names. Any other part is taken to act on every model.
_LAYERS = {
    "channels_last": "Conv|BatchNorm|GroupNorm|InstanceNorm|Pool|Upsample",
    "fast_winograd": "Conv2d",
    "fast_depthwise": "Conv",
    "fast_dropout": "Dropout|Att(entio)?n|RNN|GRU|LSTM",
    "fast_attention": "Att(entio)?n",
    "fast_rnn": "RNN|GRU|LSTM",
    "fast_gelu": "GELU|Transformer",
    "fast_embeddings": "Embedding",
}
_COMPILER = "clang++" if sys.platform == "darwin" else "g++"  # torch.compile needs it.
_COMPILE_COST = 6.0
_STARVED = 0.1
_SHORT_STEP = 0.02  # seconds; waking dozens of threads for each small operator fills much of that


class Candidate(NamedTuple):
    setting: str
    value: Any
    promise: float = 0.0  # The gain that changing it may well bring. It only orders the search.
    cost: float = 1.0  # Of its first trial, in ordinary trials.

    @property
    def label(self) -> str:
        flags = " ".join(to_flags({self.setting: self.value}))
        return flags + " (the rest)" * (self.setting == "fast")

    @property
    def group(self) -> tuple[str, ...]:
        """The settings of which a launch takes one."""
        return _CORES if self.setting in _CORES else (self.setting,)

    def is_in(self, values: Values) -> bool:
        return self.setting in values and bool(values[self.setting] == self.value)

    def toggled(self, values: Values) -> dict[str, Any]:
        """`values` without it if they have it, and otherwise with it."""
        kept = {name: value for name, value in values.items() if name not in self.group}
        return kept if self.is_in(values) else {**kept, self.setting: self.value}


def _read_names(text: str, flag: str) -> set[str]:
    names: set[str] = set()
    for word in text.replace(",", " ").split():
        name = {"ranks": "ddp"}.get(field_name(word), field_name(word))
        if name not in SEARCHED:
            close = nearest(name, SEARCHED)
            fix = f"did you mean {close}?" if close else f"use some of {', '.join(SEARCHED)}"
            raise UserError(f"{flag}: tune does not search {shown(word)}; {fix.replace('_', '-')}")
        names.update(FAST_PARTS if name == "fast" else [name])
    return names


def allowed_settings(only: str | None, skip: str, precision: bool, ranks: bool) -> set[str]:
    allowed = set(SEARCHED) if only is None else _read_names(only, "--only")
    guarded = [*((name, "--allow-precision", precision) for name in PRECISION), ("ddp", "--allow-ranks", ranks)]
    for name, flag, given in guarded:
        if name in allowed and not given:
            if only is not None:
                raise UserError(f"--only: {name.replace('_', '-')} changes what the script computes; add {flag}")
            allowed.remove(name)
    return allowed - _read_names(skip, "--skip")


def _is_reached(part: str, traits: Mapping[str, Any]) -> bool:
    if part == "fused_optimizer":
        return traits["measure"] not in ("batches", "backward")
    if part == "fast_batches":
        return traits.get("loader", True) is not None
    layers = " ".join(traits.get("layers", ()))
    return not layers or bool(re.search(_LAYERS.get(part, ""), layers, re.IGNORECASE))


def _accelerations(job: Job, parts: Collection[str], traits: Mapping[str, Any]) -> Iterator[Candidate]:
    runtime = job.situation.runtime
    for part in parts:  # The search starts with these on, and few ever lose.
        if _is_reached(part, traits):
            yield Candidate(part, True, 0.06 if part == "channels_last" else 0.01)
    if shutil.which(job.environ.get("CXX") or _COMPILER, path=job.environ.get("PATH")):
        yield Candidate("compile", True, 0.015, _COMPILE_COST)
    if has_bf16(job.situation):
        yield Candidate("bf16", True, 0.4)
    yield Candidate("int16", True, 0.1 if has_bf16(job.situation) else 0.25)
    yield Candidate("flush_denormals", True, 0.03)
    has_ipex = any(os.path.isdir(f"{folder}/intel_extension_for_pytorch") for folder in runtime.site_dirs)
    if has_ipex and (runtime.torch_version or "").startswith(IPEX_TORCH + "."):
        yield Candidate("ipex", True, 0.05, 2.0)


def _cores(job: Job, traits: Mapping[str, Any]) -> Iterator[Candidate]:
    threads = job.plan.ranks[0].share.threads
    cores = job.situation.machine.cores_within(job.situation.grant.cpus)
    if traits.get("step_seconds", _SHORT_STEP) < _SHORT_STEP:
        yield from (Candidate("threads", count, 1 + 1 / count) for count in (1, 4, threads // 4) if 0 < count < threads)
    for quarters, promise in (2, 0.15), (1, 0.08), (3, 0.05):
        # Few cores scale almost linearly; dozens are often more than a model can use.
        yield Candidate("threads", max(1, threads * quarters // 4), promise if threads > 8 else 0.02)
    sockets = [core.socket for core in cores]
    if len(set(sockets)) > 1:
        yield Candidate("sockets", (max(sockets, key=sockets.count),), 0.2)
    for shares in ("socket", "numa", "l3", 2, 4):
        if isinstance(shares, str) or shares <= len(cores):
            yield Candidate("ddp", shares, 0.3 if shares in ("socket", 2) else 0.07, 1.3)
    yield Candidate("smt", True, 0.04)


def _shards(experiment: Experiment) -> Iterator[Candidate]:
    """As numbers, which force the split: the race does the timing."""
    for per, promise in ("socket", 0.25), ("numa", 0.1), ("l3", 0.07), (4, 0.04):
        with contextlib.suppress(UserError):
            rank = experiment.plan({"split": per}).plan.ranks[0]
            if 1 < len(rank.shards) <= rank.share.threads:
                yield Candidate("split", len(rank.shards), promise)


def _runtime() -> Iterator[Candidate]:
    for setting, values, promise in (
        ("omp", ("gnu", "intel", "llvm"), 0.05),
        ("allocator", ("tcmalloc", "jemalloc", "glibc", "mimalloc"), 0.045),
        ("spin", (200, 0, 1), 0.03),
        ("affinity", ("none", "compact", "scatter"), 0.025),
        ("huge_pages", (False,), 0.012),
    ):
        for place, value in enumerate(values):
            yield Candidate(setting, value, promise / max(1, place))


def _loader(job: Job, traits: Mapping[str, Any]) -> Iterator[Candidate]:
    loader = traits.get("loader", {"workers": 0, "iterable": False})  # Unknown without the hook's timing.
    if loader is None:
        return
    share, workers = job.plan.ranks[0].share, loader["workers"]
    waiting = traits.get("waiting", _STARVED)
    counts = (max(2, 2 * workers), min(len(share.cpus), MAX_AUTO_WORKERS), max(8, 4 * workers), workers // 2)
    for count in () if loader["iterable"] else counts:
        # A first worker repeats a dataset's own random draws only in the next epoch, which a trial may not reach.
        if count != workers and (workers, count) != (0, 1):
            yield Candidate("workers", count, waiting if workers < count <= len(share.cpus) else waiting / 4)
    if workers:
        if not loader["iterable"]:
            yield Candidate("prefetch", 2 * max(1, loader["queued"] // workers), waiting / 8)
            yield Candidate("persistent_workers", True, waiting / 3)
        for count in (min(workers, share.threads // 2), max(1, share.threads // 8)):
            yield Candidate("loader_cores", count, 0.04)
    if workers and waiting >= _STARVED:
        # Spinning threads and a full set of them take the CPU time that the workers lack.
        yield Candidate("spin", 0, waiting / 2)
        yield Candidate("threads", max(1, share.threads // 2), max(0.15, waiting / 2))


class SearchSpace:
    def __init__(self, experiment: Experiment, allowed: Collection[str], earlier: Values | None = None) -> None:
        """`earlier` is the last search's winner."""
        self._experiment = experiment
        self._allowed = set(allowed)
        fast = {"fast": True, **{name: None for name in FAST if name in allowed}}
        whole = experiment.fingerprint(fast)
        self._acting = [name for name in FAST if experiment.fingerprint({**fast, name: False}) != whole]
        offered = [Candidate(name, True) for name in (*self._acting, "fast")]
        self.fast_parts = [part.setting for part in self._distinct(offered)]
        start = {**dict.fromkeys(self.fast_parts, True), **(earlier or {})}
        # What was saved for the loader has to show anew that it keeps the samples.
        self._earlier = [Candidate(name, start.pop(name), 3.0) for name in LOADING if name in start]
        self.start = {name: value for name, value in start.items() if value or name not in FAST_PARTS}

    def _distinct(self, offered: Collection[Candidate]) -> list[Candidate]:
        """Those that can start here, and that change the plan in a way of their own."""
        plans: dict[str, Candidate | None] = {self._experiment.fingerprint({}): None}
        for candidate in offered:
            values = {candidate.setting: candidate.value}
            with contextlib.suppress(UserError):
                if candidate.setting not in self._allowed:
                    continue
                if candidate.setting != "ddp" or len(self._experiment.plan(values).plan.ranks) > 1:
                    plans.setdefault(self._experiment.fingerprint(values), candidate)
        return list(filter(None, plans.values()))

    def candidates(self, traits: Mapping[str, Any]) -> list[Candidate]:
        """`traits` is what a trial of the default showed."""
        job = self._experiment.job
        offered = [*_accelerations(job, self.fast_parts, traits), *_cores(job, traits), *_shards(self._experiment)]
        offered += [*_runtime(), *_loader(job, traits), *self._earlier]
        return self._distinct(sorted(offered, key=lambda candidate: -candidate.promise))

    def spelled(self, values: Values) -> dict[str, Any]:
        """As a launch's settings, in which `fast` turns on each part that is not turned off."""
        if not values.get("fast"):
            return dict(values)
        off = [part for part in self._acting if part not in values and part not in self._experiment.base]
        others = {name: value for name, value in values.items() if name not in FAST}
        return {"fast": True, **dict.fromkeys(off, False), **others}
