"""Times the ways to compute an operator, once for each shape, and keeps the verdict for all later runs.

The ways round differently. So the first verdict that is stored holds for every process, even a seeded run's guess.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import unwrap
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import torch

from ..core.notices import first_line, notices
from ..core.steps import warming_up
from ..defaults.contention import _CONTENDED, _schedstat
from . import cache
from .operators import torchs_own

Run = Callable[[], Any]
Candidates = Mapping[str, Run]

_CLEARLY = 0.95  # the share of the fixed choice's time that another has to beat
_ROUNDS = 7  # for which it has to stay ahead
_LONG = 0.1  # seconds; in a call this long, neither a first call's set-up nor noise matters
_BUDGET, _BUDGET_SHARE = 6.0, 0.005  # seconds of timing, and the share of the job's age that is added
_USUAL_COST = 0.5  # seconds that must be left for a race to begin
_EXACT_UP_TO = 16  # larger sizes share a verdict with those in the same half of an octave
_MOST_SHAPES = 1 << 16
_CHOSEN_SEEDS = 1 << 40  # the seed that torch draws for a script that sets none is all but surely larger

enabled = True
_by_shape: dict[tuple[object, ...], str] = {}
_by_bucket: dict[tuple[object, tuple[int, ...]], str] = {}
_born, _spent = perf_counter(), 0.0


def choose(family: str, key: tuple[Any, ...], candidates: Candidates | Callable[[], Candidates]) -> str:
    """The name of the candidate to run. The first is the fixed choice, which gives way only where it clearly loses.

    `key` holds sizes, strings and tuples of them, and settles which candidates there are. They have no side effects.
    """
    timed = enabled and not torch.are_deterministic_algorithms_enabled()
    shape = family, key, timed and torch.get_num_threads()
    name = _by_shape.get(shape)
    if name is None:
        runs = candidates() if callable(candidates) else candidates
        if len(_by_shape) >= _MOST_SHAPES:
            _by_shape.clear()
        name = _by_shape[shape] = _verdict(family, key, runs) if timed and len(runs) > 1 else next(iter(runs))
    return name


def wins(family: str, key: tuple[Any, ...], ours: Run, torchs: Run, *, likely: bool = True) -> bool:
    """Whether to run ours. Unless that is `likely`, torch's is the fixed choice."""
    pairs = ("ours", ours), ("torch", torchs)
    return choose(family, (key, likely), lambda: dict(pairs if likely else pairs[::-1])) == "ours"


def if_faster(operator: str, key: tuple[Any, ...], ours: Run, *args: Any, likely: bool = True, **kwargs: Any) -> Any:
    """`ours()`, or NotImplemented where torch's own kernel is faster on these arguments. Neither writes to them."""
    faster = wins(operator, key, ours, lambda: torchs_own(operator)(*args, **kwargs), likely=likely)
    return ours() if faster else NotImplemented


def step(function: Callable[..., Any], tensors: Sequence[Any], backward: bool = True) -> Run:
    """A candidate for a fused operator: both of its passes, apart from the script's graph and modes."""

    def run() -> None:
        with torch.inference_mode(False), torch.set_grad_enabled(backward):
            leaves = [(x.clone() if x.is_inference() else x).detach().requires_grad_(backward) for x in tensors]
            out = function(*leaves)
            if backward:  # unwrapped, since this is no step of the script's
                unwrap(torch.autograd.grad)(
                    out.mul(1).sum(), leaves, allow_unused=True
                )  # `mul` makes the gradient dense

    return run


def is_seeded() -> bool:
    return bool(torch.initial_seed() < _CHOSEN_SEEDS)


def first_verdict(link: Path, verdict: str) -> str:
    """Stores a verdict unless there is one, and returns what is stored. A link is atomic, on NFS too."""
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(verdict)
    return os.readlink(link)


def _verdict(family: str, key: tuple[Any, ...], runs: Candidates) -> str:
    parts = list(_flattened(key))
    kind = family, torch.get_num_threads(), *runs, *(part if type(part) is not int else None for part in parts)
    bucket = kind, tuple(_bucket(part) for part in parts if type(part) is int)
    if bucket in _by_bucket:
        return _by_bucket[bucket]
    link = cache.path("timing") / hashlib.sha256(repr(bucket).encode()).hexdigest()[:24]
    name = None
    with suppress(OSError):
        name = os.readlink(link)
    if name not in runs:
        timed = _fastest(runs)
        name = timed or _nearest(*bucket) or next(iter(runs))
        if not timed and not is_seeded():
            return _by_bucket.setdefault(bucket, name)  # a later run may be able to time it
        try:
            with suppress(FileNotFoundError):
                if (not link.is_symlink() and link.exists()) or os.readlink(link) not in runs:
                    link.unlink()  # damaged
            name = first_verdict(link, name)
        except OSError as error:
            name = None if is_seeded() else name  # the next run with this seed could not follow it
            problem = error.strerror or first_line(error)
            notices.tell(f"--fast cannot store timings in {link.parent} ({problem}), so a run with a seed ignores them")
    return _by_bucket.setdefault(bucket, name if name and name in runs else next(iter(runs)))


def _flattened(key: Any) -> Iterator[object]:
    for part in key:
        yield from _flattened(part) if isinstance(part, tuple) else (part,)


def _bucket(size: Any) -> int:
    """Counts sizes one by one at first, and then by halves of an octave."""
    bits: int = size.bit_length()
    return int(size if size <= _EXACT_UP_TO else _EXACT_UP_TO + 2 * (bits - 5) + (size >> bits - 2) - 1)


def _nearest(kind: object, sizes: tuple[int, ...]) -> str | None:
    known = [(math.dist(sizes, others), name) for (its, others), name in list(_by_bucket.items()) if its == kind]
    return min(known)[1] if known else None


def _fastest(runs: Candidates) -> str | None:
    """None if the budget or other processes do not allow a fair race, or if a candidate fails."""
    fixed = next(iter(runs))
    best = dict.fromkeys(runs, math.inf)  # the least of each, since noise only ever adds time
    winner = None
    for number in range(_ROUNDS):
        for place, name in enumerate(best):
            expected = _USUAL_COST if best[fixed] == math.inf else best[fixed] * (len(best) - place)
            if _spent + expected > _BUDGET + _BUDGET_SHARE * (perf_counter() - _born):
                return winner
            try:
                best[name] = min(best[name], _seconds(runs[name]))
            except (RuntimeError, MemoryError, TimeoutError):
                return None
        winner = min(best, key=lambda name: best[name] * (_CLEARLY if name == fixed else 1))
        if number >= (best[fixed] < _LONG):  # past the first calls, in which oneDNN compiles
            best = {name: time for name, time in best.items() if name == fixed or time < best[winner] * 1.1}
            if len(best) == 1 or (winner == fixed and number >= 2) or (best[fixed] > _LONG and number):
                break
    return winner


def _seconds(run: Run) -> float:
    """Raises TimeoutError if others keep taking this process's cores, since times then say nothing."""
    global _spent
    warming_up.add("fast")  # until a trial has seen it
    limit = _spent + _LONG
    while _spent < limit:
        queued, clock, work = _schedstat()[1], perf_counter(), process_time()
        run()
        seconds = min(perf_counter() - clock, process_time() - work)  # the second leaves out a pause of the process
        _spent += seconds
        if _schedstat()[1] - queued <= seconds * _CONTENDED:
            return seconds
    raise TimeoutError
