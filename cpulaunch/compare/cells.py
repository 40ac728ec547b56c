"""The words and numbers of a result table, the same in every output."""

from __future__ import annotations

import math

from cpulaunch.compare.analysis import BASELINE, Report, Row
from cpulaunch.trials.statistics import ERROR_RATE


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}" if value < 999.5 else "1,000"


def memory(size: int | None) -> str:
    if size is None:
        return ""
    return f"{size / 2**30:.1f} GiB" if size >= 10 * 2**30 else f"{size / 2**20:.0f} MiB"


def relative_speed(row: Row) -> float | None:
    return 1.0 if row.verdict == BASELINE else row.ratio.estimate if row.ratio else None


def ratio(row: Row) -> str:
    speed = relative_speed(row)
    return "" if speed is None else f"{speed:.2f}×"


def interval(row: Row) -> str:
    if row.ratio is None:
        return ""
    return f"{row.ratio.low:.2f}–{row.ratio.high:.2f}" if row.ratio.high < 1000 else "unbounded"


def loss_change(shift: float | None) -> str:
    if shift is None:
        return ""
    return f"{shift:+.2%}" if math.isfinite(shift) else "not finite"


def headings(report: Report) -> list[str]:
    return ["variant", report.unit or "result", "speed", "interval", "verdict", "peak memory", "loss", "runs"]


def row_cells(row: Row) -> list[str]:
    loss = "" if row.verdict == BASELINE else loss_change(row.loss_shift)
    numbers = [figure(row.median), ratio(row), interval(row)]
    return [row.name, *numbers, row.verdict, memory(row.peak_bytes), loss, str(len(row.values))]


def how_measured(report: Report) -> str:
    return (
        f"Measured: {report.results.method.description}. Each run is a fresh launch; "
        f"speeds are paired by round, and all intervals hold together with {1 - ERROR_RATE:.0%} confidence."
    )
