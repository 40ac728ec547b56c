"""What came of the runs: their metrics, the ranked table, and the CSV and JSON files."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from cpulaunch.files import write_atomically
from cpulaunch.formatting import printable, time_span
from cpulaunch.model import JSON_SCHEMA
from cpulaunch.reports.tables import csv_text, plain_table, result_console
from cpulaunch.sweep.record import FAILED, OK, RESULT_FILES, RUNNING, STOPPED, WAITING, Entry, Record
from cpulaunch.sweep.spec import Sweep

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SHOWN_ROWS = 30


def lines_from_the_end(path: str) -> Iterator[str]:
    """Each redraw of a progress bar is a line. Nothing for a log that has been deleted."""
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        end, rest = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(end - _BLOCK, 0))
            lines = re.split(rb"[\r\n]", file.read(end - start) + rest)
            end, rest = start, lines.pop(0)[:_LONGEST_LINE] if start else b""
            yield from (_COLOUR.sub("", line.decode(errors="replace")) for line in reversed(lines) if line.strip())


def last_metric(path: str, pattern: re.Pattern[str]) -> float | None:
    """None also where the last match is `nan`: an earlier value would hide that the run diverged."""
    found = next(filter(None, map(pattern.findall, lines_from_the_end(path))), [""])[-1]
    try:
        number = float(found.strip().rstrip(".,;%"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def ranked(sweep: Sweep, record: Record, lower_is_better: bool) -> list[Entry]:
    """The best first. Only a run that has succeeded gets a rank."""
    rows: list[Entry] = []
    for run, parameters in sweep.runs.items():
        entry, status, metric = record.runs[run], record.status(run), None
        if status == RUNNING and not sweep.task:
            status = STOPPED
        if sweep.metric and status not in (WAITING, RUNNING):
            is_stored = entry.get("pattern") == sweep.metric.pattern
            metric = entry.get("metric") if is_stored else last_metric(record.log(run), sweep.metric)
        facts = {name: entry.get(name) for name in ("exit_status", "seconds", "peak_bytes", "host", "cpus")}
        log = None if status == WAITING else record.log(run)
        rows.append(dict(rank=None, run=run, parameters=parameters, metric=metric, status=status, **facts, log=log))
    best = [row for row in rows if row["status"] == OK and row["metric"] is not None]
    for rank, row in enumerate(sorted(best, key=lambda row: row["metric"], reverse=not lower_is_better), 1):
        row["rank"] = rank
    return sorted(rows, key=lambda row: row["rank"] or math.inf)


def to_json(sweep: Sweep, rows: Sequence[Entry], lower_is_better: bool) -> str:
    metric = sweep.metric and sweep.metric.pattern
    return (
        json.dumps({"schema": JSON_SCHEMA, "metric": metric, "lower_is_better": lower_is_better, "runs": rows}) + "\n"
    )


def to_csv(rows: Sequence[Entry]) -> str:
    def flat(row: Entry) -> Iterator[tuple[str, object]]:
        for column, value in row.items():
            if column != "parameters":
                yield column, value
                continue
            for name, text in value.items():
                yield f"{{{name}}}" if name in row else name, text

    return csv_text([dict(flat(row)) for row in rows])


def write(sweep: Sweep, record: Record, lower_is_better: bool) -> list[Entry]:
    """Again if the record has changed meanwhile, so that the last array task to write has every result."""
    record.refresh()
    for _ in range(3):
        rows, seen = ranked(sweep, record, lower_is_better), len(record.changed)
        for name, text in zip(RESULT_FILES, (to_csv(rows), to_json(sweep, rows, lower_is_better))):
            write_atomically(os.path.join(sweep.folder, name), text)
        record.refresh()
        if len(record.changed) == seen:
            break
    return rows


def settings_text(parameters: Mapping[str, str]) -> str:
    return printable(" ".join(f"{name}={value}" for name, value in parameters.items()))


def print_table(sweep: Sweep, rows: Sequence[Entry]) -> None:
    names = list(rows[0]["parameters"])
    headings = ["rank", "run", *map(printable, names), "metric", "time", "status"]
    kept = [index for index in range(len(headings)) if sweep.metric or index not in (0, len(names) + 2)]
    table = plain_table([headings[index] for index in kept], left=[len(kept) - 1])
    for row in rows[:_SHOWN_ROWS]:
        cells = [
            str(row["rank"] or ""),
            str(row["run"]),
            *(printable(value if len(value) <= 40 else value[:39] + "…") for value in row["parameters"].values()),
            "" if row["metric"] is None else f"{row['metric']:.10g}",
            "" if row["seconds"] is None else time_span(row["seconds"]),
            f"{FAILED} ({row['exit_status']})" if row["status"] == FAILED else row["status"],
        ]
        table.add_row(*(cells[index] for index in kept))
    console = result_console()
    console.width = max(console.width, console.measure(table, options=console.options.update_width(10_000)).maximum)
    console.print(table)
    if len(rows) > _SHOWN_ROWS:
        console.print(f"... and {len(rows) - _SHOWN_ROWS} more")
