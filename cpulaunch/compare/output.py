"""A comparison's report on a terminal, and as JSON, CSV, Markdown and HTML."""

from __future__ import annotations

import json
import math
import re
import textwrap
from typing import Any

from rich.console import Console
from rich.text import Text

from cpulaunch.compare.analysis import BASELINE, Report, Row
from cpulaunch.formatting import size
from cpulaunch.reports.pages import render
from cpulaunch.reports.tables import csv_text, markdown_table, markdown_text, plain_table
from cpulaunch.trials.measurement import figure, loss_change
from cpulaunch.trials.statistics import ERROR_RATE

SCHEMA = 1
STYLES = {"faster": "green", "slower": "red", "equivalent": "cyan", "inconclusive": "yellow", "baseline": ""}
BAR_WIDTH = 10


def _headings(report: Report) -> list[str]:
    return ["variant", report.unit or "result", "speed", "interval", "verdict", "peak memory", "loss", "runs"]


def _cells(row: Row) -> list[str]:
    speed, interval = "" if row.speed is None else f"{row.speed:.2f}×", ""
    if row.ratio:
        interval = f"{row.ratio.low:.2f}–{row.ratio.high:.2f}" if row.ratio.high < 1000 else "unbounded"
    memory = size(row.peak_bytes) if row.peak_bytes else ""
    loss = "" if row.verdict == BASELINE else loss_change(row.loss_shift)
    return [row.name, figure(row.median), speed, interval, row.verdict, memory, loss, str(len(row.values))]


def _how_measured(report: Report) -> str:
    order = "the variants of a round took turns" if report.took_turns else "speeds are paired by round"
    return (
        f"Measured: {report.results.method.description}. Each run is a fresh launch; "
        f"{order}, and all intervals hold together with {1 - ERROR_RATE:.0%} confidence."
    )


def print_report(report: Report, console: Console) -> None:
    headings = _headings(report)
    shown = len(headings) if console.width >= 100 else 6
    width = BAR_WIDTH if console.width >= 100 else BAR_WIDTH // 2
    table = plain_table([headings[0], "", *headings[1:5], "memory", *headings[6:shown]], left=(0, 1, 5))
    fastest = max(row.speed or 0 for row in report.rows)
    block = "#" if console.options.ascii_only else "█"
    for row in report.rows:
        name, *rest = (Text(text) for text in _cells(row)[:shown])
        style = STYLES.get(row.verdict, "red")
        rest[3].stylize(style)
        bar = block * max(1, round(width * row.speed / fastest)) if row.speed else ""
        table.add_row(name, Text(bar, style), *rest)
    console.print(table)
    console.print()
    shown_already = {""}
    for row in report.rows:
        if row.note:
            console.print(f"{row.name}: {row.note}", soft_wrap=True)
        if row.traceback not in shown_already:
            shown_already.add(row.traceback)
            console.print(textwrap.indent(row.traceback, "    "), soft_wrap=True)
    for text in (_how_measured(report), *report.remarks):
        console.print(text, soft_wrap=True)
    console.print(report.conclusion, style="bold", soft_wrap=True)
    if report.winner:
        console.print(f"  {report.winner.command}", soft_wrap=True)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _fields(row: Row, unit: str) -> dict[str, Any]:
    return {
        "variant": row.name,
        "verdict": row.verdict,
        "median": row.median,
        "unit": unit,
        "speed": row.speed,
        "low": row.ratio.low if row.ratio else None,
        "high": _finite(row.ratio.high) if row.ratio else None,
        "runs": len(row.values),
        "failures": row.failures,
        "peak_bytes": row.peak_bytes,
        "loss_shift": _finite(row.loss_shift),
        "command": row.command,
        "note": row.note,
    }


def to_json(report: Report) -> str:
    results = report.results
    document = {
        "schema": SCHEMA,
        "target": results.target,
        "machine": results.machine,
        "measure": results.method.measure,
        "finished": results.finished,
        "baseline": report.baseline.name if report.baseline else None,
        "winner": report.winner.name if report.winner else None,
        "noise": report.noise,
        "conclusion": report.conclusion,
        "remarks": report.remarks,
        "turns": report.took_turns,
        "variants": [
            {**_fields(row, report.unit), "values": list(row.values.values()), "traceback": row.traceback}
            for row in report.rows
        ],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def to_csv(report: Report) -> str:
    return csv_text([_fields(row, report.unit) for row in report.rows])


def to_markdown(report: Report) -> str:
    results = report.results
    commands = "\n".join(f"# {' '.join(row.name.split())}\n{row.command}" for row in report.rows)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", commands)), default=0))
    blocks = [
        f"# {markdown_text(results.target)}",
        f"On {markdown_text(results.machine)}, {results.started}.",
        markdown_table([*_headings(report), "note"], ([*_cells(row), row.note] for row in report.rows), left=(0, 4, 8)),
        *map(markdown_text, (report.conclusion, *report.remarks, _how_measured(report))),
        f"{fence}sh\n{commands}\n{fence}\n",
    ]
    return "\n\n".join(blocks)


class _Axis:
    """The horizontal axis of a plot."""

    LEFT, RIGHT = 290, 870

    def __init__(self, values: list[float]) -> None:
        margin = 0.05 * ((max(values) - min(values)) or max(values))
        self.low, self.high = max(0.0, min(values) - margin), max(values) + margin
        rough = (self.high - self.low) / 7
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        self.ticks = [step * number for number in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]

    def x(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.LEFT + share * (self.RIGHT - self.LEFT), 1)


def to_html(report: Report) -> str:
    measured = [row for row in report.rows if row.values]
    # The interval of two or three pairs can be wide enough to flatten all else.
    ends = [end for row in measured if (ratio := row.ratio) for end in (ratio.low, min(ratio.high, 2 * ratio.estimate))]
    return render(
        "compare/page.html",
        report=report,
        measured=measured,
        speed_axis=_Axis([1.0, *ends]),
        value_axis=_Axis([value for row in measured for value in row.values.values()] or [1.0]),
        headings=_headings(report),
        cells=_cells,
        figure=figure,
        how_measured=_how_measured(report),
    )
