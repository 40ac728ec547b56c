"""A report as JSON, CSV and Markdown."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from typing import Any

from cpulaunch.compare import cells
from cpulaunch.compare.analysis import Report, Row

SCHEMA = 1


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _fields(row: Row, unit: str) -> dict[str, Any]:
    return {
        "variant": row.name,
        "verdict": row.verdict,
        "median": row.median,
        "unit": unit,
        "speed": cells.relative_speed(row),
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
        "variants": [{**_fields(row, report.unit), "values": list(row.values.values())} for row in report.rows],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return "'" + value if isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r\n") else value


def to_csv(report: Report) -> str:
    rows = [_fields(row, report.unit) for row in report.rows]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows(map(_inert, row.values()) for row in rows)
    return text.getvalue()


def _literal(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#!$])", r"\\\1", " ".join(text.split()))


def _table_line(texts: list[str]) -> str:
    return "| " + " | ".join(map(_literal, texts)) + " |"


def to_markdown(report: Report) -> str:
    results = report.results
    lines = [f"# {_literal(results.target)}", "", f"On {_literal(results.machine)}, {results.started}.", ""]
    lines += [_table_line([*cells.headings(report), "note"]), "|---|--:|--:|--:|---|--:|--:|--:|---|"]
    lines += [_table_line([*cells.row_cells(row), row.note]) for row in report.rows]
    for paragraph in (report.conclusion, *report.remarks, cells.how_measured(report)):
        lines += ["", _literal(paragraph)]
    commands = "\n".join(f"# {' '.join(row.name.split())}\n{row.command}" for row in report.rows)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", commands)), default=0))
    return "\n".join([*lines, "", f"{fence}sh", commands, fence, ""])
