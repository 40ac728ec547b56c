"""What came of the runs: their metrics, the ranked table, and the CSV and JSON files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence

from cpulaunch.files import write_atomically
from cpulaunch.formatting import printable, time_span
from cpulaunch.model import JSON_SCHEMA
from cpulaunch.reports.tables import csv_text, plain_table, result_console
from cpulaunch.sweep.logs import last_metric
from cpulaunch.sweep.record import FAILED, OK, RESULT_FILES, RUNNING, STOPPED, WAITING, Entry, Record
from cpulaunch.sweep.spec import Sweep

_SHOWN_ROWS = 30


def ranked(sweep: Sweep, record: Record, lower_is_better: bool) -> list[Entry]:
    """The best first. Only a run that has succeeded gets a rank."""
    rows: list[Entry] = []
    for run, parameters in sweep.runs.items():
        entry, status, metric = record.runs[run], record.status(run), None
        if status == RUNNING and not sweep.task:
            status = STOPPED
        if sweep.metric and status not in (WAITING, RUNNING):
            is_stored = entry.get("pattern") == sweep.metric.pattern
            metric = entry.get("metric") if is_stored else None
            if metric is None and not (is_stored and "log_start" in entry):
                metric = last_metric(record.log(run), sweep.metric, record.log_start(run)).value
        facts = {name: entry.get(name) for name in ("exit_status", "seconds", "peak_bytes", "host", "cpus")}
        facts["log"] = None if status == WAITING else record.log(run)
        facts["code_version"] = "+".join(filter(None, map(entry.get, ("began_with", "code")))) or None
        rows.append(dict(rank=None, run=run, parameters=parameters, metric=metric, status=status, **facts))
    best = [row for row in rows if row["status"] == OK and row["metric"] is not None]
    for rank, row in enumerate(sorted(best, key=lambda row: row["metric"], reverse=not lower_is_better), 1):
        row["rank"] = rank
    return sorted(rows, key=lambda row: row["rank"] or math.inf)


def unranked(sweep: Sweep, record: Record, rows: Sequence[Entry]) -> str | None:
    """A line on the runs that have succeeded and have no metric."""
    runs = [row["run"] for row in rows if row["status"] == OK and row["metric"] is None]
    if not (sweep.metric and runs):
        return None
    problem = last_metric(record.log(runs[0]), sweep.metric, record.log_start(runs[0])).problem
    which = f"run {runs[0]}" + f" (and {len(runs) - 1} more)" * (len(runs) > 1)
    return f"--metric found no number for {which}: {problem}; another --metric ranks anew, and repeats no run"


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


def print_table(sweep: Sweep, rows: Sequence[Entry], outdated: Collection[int]) -> None:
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
        if row["run"] in outdated:
            cells[-1] += f", earlier code {printable(row['code_version'])}"
        table.add_row(*(cells[index] for index in kept))
    console = result_console()
    console.width = max(console.width, console.measure(table, options=console.options.update_width(10_000)).maximum)
    console.print(table)
    if len(rows) > _SHOWN_ROWS:
        console.print(f"... and {len(rows) - _SHOWN_ROWS} more")
