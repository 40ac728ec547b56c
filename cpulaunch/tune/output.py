"""What a tuning run found, for people and as JSON."""

from __future__ import annotations

import json
import math
import shlex
import statistics
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from cpulaunch.compare import cells
from cpulaunch.compare.terminal import plain_table
from cpulaunch.formatting import counted
from cpulaunch.settings import to_flags
from cpulaunch.trials.measurement import loss_shift
from cpulaunch.tune.tuning import Tuning, Values

SCHEMA = 1


class Finding(NamedTuple):
    setting: str
    trials: int
    effect: float | None  # On speed, as a ratio.
    spread: float | None
    outcome: str


def name_of(values: Values) -> str:
    return shlex.join(to_flags(values)) or "default"


def findings(tuning: Tuning) -> list[Finding]:
    search, best = tuning.search, tuning.search.best()
    rows = []
    for index, choice in enumerate(search.choices):
        trials, effect = search.trials_with(index), search.belief.difference(index)
        if not trials:
            rows.append(Finding(choice.label, 0, None, None, search.failed.get(index, "not tried")))
            continue
        outcome = "dropped" if search.is_loser(index, best) else "no clear gain"
        if index in best:
            outcome = "kept" if tuning.confirmed else "not confirmed"
        rows.append(Finding(choice.label, trials, math.exp(effect.mean), effect.spread, outcome))
    return sorted(rows, key=lambda row: -(row.effect or 0))


def loss_movement(tuning: Tuning) -> tuple[float | None, float | None]:
    """Of the candidate against the default; and of the default against itself, as with an unseeded script."""
    moved = [shift for pair in tuning.pairs if (shift := loss_shift(*pair)) is not None]
    first = tuning.history[0].result if tuning.pairs else None
    own = [abs(shift) for _, run in tuning.pairs if first and (shift := loss_shift(run, first)) is not None]
    return statistics.median(moved) if moved else None, statistics.median(own) if own else None


def gain_text(tuning: Tuning) -> str:
    ratio = tuning.ratio()
    if ratio is None:
        return ""
    bounds = f"{ratio.low:.2f} to {ratio.high:.2f}, " if ratio.high < 1000 else ""
    return f"{ratio.estimate:.2f}x the default ({bounds}{counted(ratio.pairs, 'pair')} of fresh runs)"


def _confirmation(tuning: Tuning) -> list[str]:
    if not tuning.pairs:
        return []
    lines = [f"{name_of(tuning.search.values(tuning.candidate))}: {gain_text(tuning)}."]
    ours, theirs = (max(pair[side].peak_bytes or 0 for pair in tuning.pairs) for side in (0, 1))
    if ours and theirs:
        lines.append(f"Peak memory: {cells.memory(ours)}, against {cells.memory(theirs)}.")
    moved, own = loss_movement(tuning)
    if moved is None:
        return [*lines, "The loss was not observed."]
    between = f"; between two default runs it moves by {own:.2%}" if own is not None else ""
    return [*lines, f"The loss of the first steps moved by {cells.loss_change(moved)}{between}."]


def print_findings(tuning: Tuning, console: Console) -> None:
    rows = findings(tuning)
    table = plain_table(["setting", "trials", "effect", "outcome"], left=(0, 3))
    table.columns[0].no_wrap, table.columns[3].no_wrap = True, False
    for row in rows:
        effect = "" if row.effect is None else f"{row.effect - 1:+.0%} ±{row.spread:.0%}"
        if row.outcome != "not tried":
            style = "green" if row.outcome == "kept" else ""
            table.add_row(Text(row.setting), str(row.trials), effect, Text(row.outcome, style))
    if table.rows:
        console.print(table)
        console.print()
    untried = [row.setting for row in rows if row.outcome == "not tried"]
    for line in ([f"Not tried: {' '.join(untried)}"] if untried else []) + _confirmation(tuning):
        console.print(line, soft_wrap=True)


def to_json(tuning: Tuning, command: str, profile: str | None) -> str:
    ratio, (moved, _) = tuning.ratio(), loss_movement(tuning)
    gain = ratio and {"speed": ratio.estimate, "low": ratio.low, "pairs": ratio.pairs}
    trials: list[dict[str, Any]] = [
        {"phase": tried.phase, "flags": to_flags(tried.values)}
        | {
            name: getattr(tried.result, name)
            for name in ("status", "value", "unit", "duration", "peak_bytes", "detail")
        }
        for tried in tuning.history
    ]
    document = {
        "schema": SCHEMA,
        "confirmed": tuning.confirmed,
        "reason": tuning.reason,
        "flags": to_flags(tuning.winner),
        "candidate": to_flags(tuning.search.values(tuning.candidate)),
        "gain": gain,
        "loss_shift": moved,
        "command": command,
        "profile": profile,
        "settings": [row._asdict() for row in findings(tuning)],
        "trials": trials,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
