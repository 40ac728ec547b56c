"""What a search found, for people and as JSON."""

from __future__ import annotations

import json
import math
import shlex
import statistics
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from cpulaunch.formatting import counted, size
from cpulaunch.reports.tables import plain_table
from cpulaunch.settings import to_flags
from cpulaunch.trials.experiment import Values
from cpulaunch.trials.measurement import loss_change, loss_shift
from cpulaunch.tune.search import Search

SCHEMA = 1
NOT_TRIED = "not tried"

Spelling = Callable[[Values], Values]


class Finding(NamedTuple):
    setting: str
    trials: int
    effect: float | None  # On speed, as a ratio.
    spread: float | None
    outcome: str


def name_of(values: Values) -> str:
    return shlex.join(to_flags(values)) or "default"


def findings(search: Search) -> list[Finding]:
    rows = []
    for candidate in search.candidates:
        logs = search.effects.get(candidate, [])
        effect = math.exp(statistics.fmean(logs)) if logs else None
        spread = search.noise / math.sqrt(len(logs)) if logs else None
        if candidate.is_in(search.best):
            outcome = "kept" if search.confirmed else "not confirmed"
        elif effect and spread:
            outcome = "dropped" if math.log(effect) < -1.5 * spread else "no clear gain"
        else:
            outcome = NOT_TRIED
        rows.append(Finding(candidate.label, len(logs), effect, spread, search.failed.get(candidate, outcome)))
    return sorted(rows, key=lambda row: -(row.effect or 0))


def loss_movement(search: Search) -> tuple[float | None, float | None]:
    """Of the candidate against the default; and of the default against itself, as with an unseeded script."""
    moved = [shift for pair in search.pairs if (shift := loss_shift(*pair)) is not None]
    first = search.history[0].result if search.pairs else None
    own = [
        abs(shift)
        for _, run in search.pairs
        if first and run is not first and (shift := loss_shift(run, first)) is not None
    ]
    return statistics.median(moved) if moved else None, statistics.median(own) if own else None


def gain_text(search: Search) -> str:
    ratio = search.ratio()
    if ratio is None:
        return ""
    bounds = f"{ratio.low:.2f} to {ratio.high:.2f}, " if ratio.high < 1000 else ""
    return f"{ratio.estimate:.2f}x the default ({bounds}{counted(ratio.pairs, 'pair')} of fresh runs)"


def _confirmation(search: Search, spelled: Spelling) -> list[str]:
    if not search.pairs:
        return []
    lines = [f"{name_of(spelled(search.best))}: {gain_text(search)}."]
    ours, theirs = (max(pair[side].peak_bytes or 0 for pair in search.pairs) for side in (0, 1))
    if ours and theirs:
        lines.append(f"Peak memory: {size(ours)}, against {size(theirs)}.")
    if search.best.get("allocator") == "tcmalloc":
        lines.append("tcmalloc makes all of a zeroed array resident at once; mind large ones that are made later.")
    moved, own = loss_movement(search)
    if moved is None:
        return [*lines, "The loss was not observed."]
    between = f"; between two default runs it moves by {own:.2%}" if own is not None else ""
    return [*lines, f"The loss of the first steps moved by {loss_change(moved)}{between}."]


def print_findings(search: Search, spelled: Spelling, console: Console) -> None:
    rows = findings(search)
    table = plain_table(["setting", "trials", "effect", "outcome"], left=(0, 3))
    table.columns[0].no_wrap, table.columns[3].no_wrap = True, False
    for row in rows:
        effect = "" if row.effect is None else f"{row.effect - 1:+.0%} ±{row.spread:.0%}"
        if row.trials or row.outcome not in (NOT_TRIED, "kept", "not confirmed"):
            style = "green" if row.outcome == "kept" else ""
            table.add_row(Text(row.setting), str(row.trials), effect, Text(row.outcome, style))
    if table.rows:
        console.print(table)
        console.print()
    failures = {result.traceback: values for _, values, result in search.history if result.traceback}
    lines = [
        f"{name_of(spelled(values))} failed:\n{textwrap.indent(text, '    ')}" for text, values in failures.items()
    ]
    if untried := [row.setting for row in rows if row.outcome == NOT_TRIED]:
        lines.append(f"Not tried within the budget: {' '.join(untried)}")
    for line in lines + _confirmation(search, spelled):
        console.print(line, soft_wrap=True)


def to_json(search: Search, spelled: Spelling, command: str, profile: str | None) -> str:
    ratio, (moved, _) = search.ratio(), loss_movement(search)
    gain = ratio and {"speed": ratio.estimate, "low": ratio.low, "pairs": ratio.pairs}
    trials: list[dict[str, Any]] = [
        {"phase": tried.phase, "flags": to_flags(spelled(tried.values))}
        | {
            name: getattr(tried.result, name)
            for name in ("status", "value", "unit", "duration", "peak_bytes", "detail", "traceback")
        }
        for tried in search.history
    ]
    document = {
        "schema": SCHEMA,
        "confirmed": search.confirmed,
        "reason": search.reason,
        "flags": to_flags(spelled(search.winner)),
        "candidate": to_flags(spelled(search.best)),
        "gain": gain,
        "loss_shift": moved,
        "command": command,
        "profile": profile,
        "settings": [row._asdict() for row in findings(search)],
        "trials": trials,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
