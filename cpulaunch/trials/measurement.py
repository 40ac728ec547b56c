"""How a trial is measured, and what came of one."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cpulaunch.errors import UserError, shown

OK, CRASHED, HUNG, OUT_OF_MEMORY = "ok", "crashed", "hung", "out of memory"
UNMEASURED, REFUSED = "not measured", "cannot start"
MEASURES = ("auto", "steps", "backward", "batches", "wall")
FEWEST_VALUES = 3
LONGEST_LINE = 4096


@dataclass(frozen=True)
class Method:
    measure: str = "auto"  # One of MEASURES, or "metric". The first good trial settles "auto".
    seconds: float = 2.0
    warmup: int = 3
    metric: str | None = None
    lower_is_better: bool = False

    @property
    def is_cost(self) -> bool:
        return self.measure == "wall" or self.lower_is_better

    def speed(self, value: float) -> float:
        return 1 / value if self.is_cost else value

    @property
    def description(self) -> str:
        if self.measure == "metric":
            return f"the number matched by {self.metric}"
        if self.measure in ("wall", "auto"):
            return "wall time of the whole script"
        what = {"steps": "optimizer steps", "backward": "backward passes", "batches": "loader batches"}[self.measure]
        return f"{what}, timed for {self.seconds:g} s after warm-up"


@dataclass(frozen=True)
class Observation:
    status: str
    value: float | None = None
    unit: str = ""
    duration: float = 0.0  # Of the whole trial.
    peak_bytes: int | None = None
    detail: str = ""
    losses: tuple[float | None, ...] = ()  # None for one that was not finite.
    traits: Mapping[str, Any] = field(default_factory=dict)  # What else was seen; any key may be missing.

    @property
    def summary(self) -> str:
        return f"{figure(self.value)} {self.unit}" if self.status == OK else self.status

    @property
    def traceback(self) -> str:
        """Of a failed trial; without one, the end of its output."""
        return str(self.traits.get("traceback", ""))

    @property
    def took_turns(self) -> bool:
        return bool(self.traits.get("turns"))


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def compile_metric(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"--metric: {shown(pattern)} is not a regular expression ({error}); correct it") from None
    if compiled.groups != 1:
        raise UserError(f"--metric: {shown(pattern)} needs one group around the number, like '([0-9.]+) it/s'")
    return compiled


def read_number(text: str) -> float | None:
    """A finite number, perhaps with commas between thousands, or a full stop or % after it."""
    text = text.strip().rstrip(".,;%")
    grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text)
    try:
        number = float(text.replace(",", "" if grouped else "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


class MetricReader:
    """Collects the numbers that a script prints, progress bars included."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._pattern = compile_metric(method.metric or "")
        self._values: list[float] = []
        self._unfinished = ""
        self._warm_since: float | None = None

    def feed(self, text: str, now: float) -> None:
        *lines, rest = re.split(r"[\r\n]", self._unfinished + text)
        self._unfinished = rest[-LONGEST_LINE:]
        found = (match[1] for line in lines for match in self._pattern.finditer(line[:LONGEST_LINE]))
        self._values.extend(number for text in found if (number := read_number(text or "") or 0) > 0)
        if self._warm_since is None and len(self._values) >= self._method.warmup:
            self._warm_since = now

    def has_enough(self, now: float) -> bool:
        long_enough = self._warm_since is not None and now - self._warm_since >= self._method.seconds
        return long_enough and len(self._values) >= self._method.warmup + FEWEST_VALUES

    def value(self) -> float | None:
        warm = self._values[self._method.warmup :] or self._values[-1:]
        return statistics.median(warm) if warm else None


def loss_shift(first: Observation, second: Observation) -> float | None:
    """How far the first's loss lies from the second's, relatively, over the last steps that both took."""
    pairs = list(zip(first.losses, second.losses))[-5:]
    theirs = [loss for _, loss in pairs if loss is not None]
    ours = [loss for loss, _ in pairs if loss is not None]
    if not pairs or len(theirs) < len(pairs) or not sum(theirs):
        return None
    return (sum(ours) - sum(theirs)) / abs(sum(theirs)) if len(ours) == len(pairs) else math.inf


def loss_change(shift: float | None) -> str:
    if shift is None:
        return ""
    return f"{shift:+.2%}" if math.isfinite(shift) else "not finite"
