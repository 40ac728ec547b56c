"""Times a model's first steps, some split and some whole, and keeps the faster way."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from ..core.notices import first_line, notices
from ..core.steps import progress, warming_up
from ..fast import cache
from ..fast.timing import first_verdict, is_seeded

# The schedule is counted, not timed, so that two runs with the same verdicts compute the same.
ROUNDS = 4  # split ones, and then as many whole ones
_RATIOS = (1.0, 0.97)  # of split to whole time, to be beaten after each such block
_MAX_CALLS = 8  # in a round whose backward pass never comes

Kind = tuple[bool, int]  # whether calls need gradients, and the power of two that their size is under


class Timing:
    """A round lasts from a call to the first call after a backward pass. So it holds the loss and the optimizer too."""

    def __init__(self, name: str, identity: Callable[[], object]) -> None:
        """`identity` tells the model and its shards from others, the same in every run."""
        self._name, self._identity = name, identity
        self.verdicts: dict[Kind, bool] = {}  # whether to split
        self._costs: dict[Kind, list[float]] = {}
        self._kind: Kind | None = None  # of the round that has begun
        self._start, self._size, self._calls, self._backwards = 0.0, 0, 0, 0

    def before_call(self) -> None:
        kind = self._kind
        if kind and (not kind[0] or progress.backwards != self._backwards or self._calls == _MAX_CALLS):
            costs = self._costs[kind]
            costs.append((time.perf_counter() - self._start) / self._size)
            self.drop_round()
            if len(costs) % (2 * ROUNDS) == 0:
                self._judge(kind, costs)

    def drop_round(self) -> None:
        self._kind = None
        warming_up.discard("split")

    def splits(self, kind: Kind, size: int) -> bool:
        """Whether this call, which could be split, should be."""
        if kind in self.verdicts:
            return self.verdicts[kind]
        if self._kind is None:
            self._kind, self._start, self._backwards = kind, time.perf_counter(), progress.backwards
            self._size = self._calls = 0
            if kind[0]:
                warming_up.add("split")
        self._size, self._calls = self._size + size, self._calls + 1
        return _is_split(len(self._costs.setdefault(self._kind, [])))

    def _judge(self, kind: Kind, costs: list[float]) -> None:
        # The fastest of each, since warming up and other jobs only ever add time.
        split, whole = (min(cost for at, cost in enumerate(costs) if _is_split(at) is way) for way in (True, False))
        block = len(costs) // (2 * ROUNDS)
        faster, source = _as_before((self._identity(), kind, block), split < whole * _RATIOS[block - 1])
        if not faster or block == len(_RATIOS):
            self.verdicts[kind] = faster
            outcome = "is split, because that was" if faster else "runs whole, because split steps were no"
            notices.tell(f"--split: {self._name} {outcome} faster{'' if kind[0] else ' in evaluation'}{source}")


def _is_split(number: int) -> bool:
    return number // ROUNDS % 2 == 0


def _as_before(question: object, faster: bool) -> tuple[bool, str]:
    """The two ways round differently. So the first run of a script with a seed decides for all that follow."""
    if not is_seeded():
        return faster, ""
    setting = torch.initial_seed(), torch.__version__, torch.backends.cpu.get_cpu_capability()
    accelerations = [os.environ.get(f"CPULAUNCH_HOOK_{name}") for name in ("FAST", "WHOLE_MODEL")]
    key = hashlib.sha256(repr((question, setting, accelerations)).encode())
    with suppress(OSError, AttributeError, TypeError):
        key.update(Path(sys.modules["__main__"].__file__).read_bytes())  # type: ignore[arg-type]
    folder = cache.folder("split")
    link = folder / f"1-{key.hexdigest()[:24]}"
    try:
        before = first_verdict(link, "split" if faster else "whole") == "split"
    except OSError as error:
        notices.tell(
            f"--split cannot store its timing, so this seed may round otherwise next time ({first_line(error)})"
        )
        return faster, ""
    return before, "" if before == faster else f" in an earlier run with this seed (delete {folder} to time anew)"
