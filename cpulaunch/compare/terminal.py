"""Progress and results on a terminal, or in a batch log."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from cpulaunch.compare import cells
from cpulaunch.compare.analysis import Report
from cpulaunch.console import say
from cpulaunch.formatting import clock
from cpulaunch.trials.measurement import OK, Observation

STYLES = {"faster": "green", "slower": "red", "equivalent": "cyan", "inconclusive": "yellow", "baseline": ""}
BAR_WIDTH = 10
LOG_WIDTH = 130
Advance = Callable[[str, float, float], None]


def outcome(result: Observation) -> str:
    return f"{cells.figure(result.value)} {result.unit}" if result.status == OK else result.status


@contextlib.contextmanager
def progress(quiet: bool) -> Iterator[Advance]:
    """Gives `advance(text, share done, seconds left)`: a bar on a terminal, otherwise a line each time."""
    console = Console(stderr=True)
    if quiet or not console.is_terminal:
        yield lambda text, done, left: None if quiet else say(f"{done:4.0%}, ETA {clock(left)}  {text}")
        return
    columns = (BarColumn(20), TextColumn("{task.percentage:3.0f}% ETA {task.fields[left]}"))
    # It is drawn between trials only, so that it takes no CPU time from them.
    label = TextColumn("{task.description}", markup=False)
    with Progress(*columns, label, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("first trial", total=1.0, left="-:--")
        yield lambda text, done, left: bar.update(
            task,
            description=text[: max(10, console.width - 40)],
            completed=done,
            left=clock(left),
            refresh=True,
        )


@contextlib.contextmanager
def ending_like_ctrl_c() -> Iterator[list[int]]:
    """Swallows Ctrl-C, TERM and HUP once the trial is cleared away. The list gets the signal's number."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else [])]
    before = {n: signal.signal(n, interrupt) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def result_console(stderr: bool = False) -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        width=None if sys.stdout.isatty() else LOG_WIDTH,
    )


def plain_table(headings: list[str], left: tuple[int, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in left else "right", overflow="fold", no_wrap=index > 0)
    return table


def print_report(report: Report, console: Console) -> None:
    headings = cells.headings(report)
    shown = len(headings) if console.width >= 100 else 6
    width = BAR_WIDTH if console.width >= 100 else BAR_WIDTH // 2
    table = plain_table([headings[0], "", *headings[1:5], "memory", *headings[6:shown]], left=(0, 1, 5))
    fastest = max(cells.relative_speed(row) or 0 for row in report.rows)
    block = "#" if console.options.ascii_only else "█"
    for row in report.rows:
        name, *rest = (Text(text) for text in cells.row_cells(row)[:shown])
        style = STYLES.get(row.verdict, "red")
        rest[3].stylize(style)
        speed = cells.relative_speed(row)
        table.add_row(name, Text(block * max(1, round(width * speed / fastest)) if speed else "", style), *rest)
    console.print(table)
    console.print()
    for row in report.rows:
        if row.note:
            console.print(f"{row.name}: {row.note}", soft_wrap=True)
    for text in (cells.how_measured(report), *report.remarks):
        console.print(text, soft_wrap=True)
    console.print(report.conclusion, style="bold", soft_wrap=True)
    if report.winner:
        console.print(f"  {report.winner.command}", soft_wrap=True)
