"""The report as one HTML file: inline SVG, no scripts that run, nothing fetched."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, NamedTuple

from cpulaunch import cpulist
from cpulaunch.formatting import clock, percent, size, time_span
from cpulaunch.watch.summary import WORKER_STATES

Json = dict[str, Any]
_LEFT, _PLOT_WIDTH, _PLOT_HEIGHT, _TOP = 84, 856, 110, 8
_MAX_RANK_CHARTS = 8
_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --soft: #667085; --line: #dfe3ea; --paper: #fff;
  --card: #f6f7f9; --a: #2b7bba; --b: #e8912d; --load: #23864f }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #98a2b3; --line: #333b49;
  --paper: #14181f; --card: #1d232d; --a: #58a6e0; --load: #4cc282 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 960px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.05rem; margin: 1.8rem 0 .3rem } h3 { margin: 0 }
code { overflow-wrap: anywhere } small, .soft { color: var(--soft); font-weight: normal }
section { background: var(--card); border-left: 4px solid var(--b); padding: .8rem 1rem; margin: 1rem 0 }
section p, section ul { margin: .4rem 0 } section code { font-weight: bold; user-select: all }
svg { width: 100%; display: block } svg text { font-size: 12px; fill: var(--soft) }
svg line { stroke: var(--line) } svg rect { shape-rendering: crispEdges }
.a { fill: var(--a); color: var(--a) } .b { fill: var(--b); color: var(--b) } .load { fill: var(--load) }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem .6rem .3rem 0; border-bottom: 1px solid var(--line) }
"""


class _Bar(NamedTuple):
    start: float
    length: float
    parts: Sequence[float]  # stacked from the bottom


def page(report: Json) -> str:
    data = json.dumps(report).replace("<", "\\u003c")
    status = "" if report["exit_status"] is None else f" · exit status {report['exit_status']}"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="generator" content="{report["format"]} {report["schema"]}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>cpulaunch: {escape(report["command"])}</title><style>{_STYLE}</style></head><body>
<h1>{escape(report["headline"].capitalize())}</h1>
<p class="soft"><code>{escape(report["command"])}</code> · {escape(report["host"])} ·
{time_span(report["seconds"])}{status}</p>
<p>{escape(" · ".join(report["summary"]))}</p>
{"".join(_finding(finding, len(report["ranks"])) for finding in report["findings"])}
{"".join(f"<p>{escape(note)}</p>" for note in report["notes"])}
{"".join(_step_charts(report, rank) for rank in report["ranks"][:_MAX_RANK_CHARTS])}
{_load_map(report)}
{_job_charts(report)}
{_rank_table(report["ranks"])}
<script type="application/json" id="report">{data}</script>
</body></html>
"""


def _finding(finding: Json, ranks: int) -> str:
    who = f" <small>rank {cpulist.render(finding['ranks'])}</small>" if ranks > 1 else ""
    facts = "".join(f"<li>{escape(fact)}</li>" for fact in finding["evidence"])
    return (
        f"<section><h3>{escape(finding['title'])}{who}</h3><ul>{facts}</ul>"
        f"<p>{escape(finding['advice'])}</p><p>Try <code>{escape(finding['flags'])}</code></p></section>"
    )


def _over_time(report: Json, names: Sequence[str], rank: int | None = None) -> list[_Bar]:
    """The named figures of one rank, or their sums over all ranks."""
    bars = []
    for frame in report["timeline"]:
        uses = [use for use in frame["ranks"] if rank in (None, use["rank"])]
        bars.append(_Bar(frame["start"], frame["seconds"], [sum(use[name] for use in uses) for name in names]))
    return bars


def _step_charts(report: Json, rank: Json) -> str:
    who = f" of rank {rank['rank']}" if len(report["ranks"]) > 1 else ""
    legend = ("compute", "waiting for data")
    means = _over_time(report, ("compute_seconds", "wait_seconds"), rank["rank"])
    last = [_Bar(index, 0.8, (step - wait, wait)) for index, (step, wait) in enumerate(rank["last_steps"])]
    return _chart(f"Mean step time{who}", legend, means, time_span, _time_label(report)) + _chart(
        f"The last {len(last)} steps{who}, one by one", legend, last, time_span, lambda index: f"{index:.0f}"
    )


def _job_charts(report: Json) -> str:
    when = _time_label(report)
    throttled = [_Bar(frame["start"], frame["seconds"], [frame["throttled"]]) for frame in report["timeline"]]
    in_use = _over_time(report, ("trainer_cpus", "worker_cpus"))
    disk = _over_time(report, ("disk_bytes_per_s",))
    charts = (
        _chart("CPUs in use by the job", ("training", "loader workers"), in_use, "{:.3g}".format, when),
        _chart("Threads queueing for a CPU", (), _over_time(report, ("queued_threads",)), "{:.3g}".format, when),
        _chart("Page faults per second", (), _over_time(report, ("page_faults_per_s",)), "{:,.0f}".format, when),
        _chart("Read from storage per second", (), disk, size, when) if _peak(disk) >= 2**20 else "",
        _chart("Quota periods throttled", (), throttled, percent, when),
    )
    return "".join(charts)


def _time_label(report: Json) -> Callable[[float], str]:
    return clock if report["seconds"] >= 100 else lambda seconds: f"{seconds:.3g} s"


def _peak(bars: Sequence[_Bar]) -> float:
    return max((sum(bar.parts) for bar in bars), default=0)


def _round_up(value: float) -> float:
    """To a number that reads well on an axis."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 5, 10) if step * unit >= value * 0.999)


def _chart(
    title: str,
    legend: Sequence[str],
    bars: Sequence[_Bar],
    value_label: Callable[[float], str],
    position_label: Callable[[float], str],
) -> str:
    """Stacked bars; nothing where there is nothing to show."""
    peak = _peak(bars)
    if peak <= 0:
        return ""
    peak = 2 * _round_up(peak / 2)
    end = bars[-1].start + bars[-1].length
    shapes = []
    for share in (0, 0.5, 1):
        y = _TOP + _PLOT_HEIGHT * (1 - share)
        shapes.append(f'<line x1="{_LEFT}" x2="{_LEFT + _PLOT_WIDTH}" y1="{y}" y2="{y}"/>')
        shapes.append(_label(_LEFT - 8, y + 4, value_label(peak * share) if share else "0", "end"))
    for bar in bars:
        across, y = _across(bar.start, bar.length, end), float(_TOP + _PLOT_HEIGHT)
        shapes.append(f"<g><title>{position_label(bar.start)}: {' + '.join(map(value_label, bar.parts))}</title>")
        for style, part in zip("ab", bar.parts):
            height = _PLOT_HEIGHT * part / peak
            y -= height
            shapes.append(f'<rect class="{style}" {across} y="{y:.1f}" height="{height:.1f}"/>')
        shapes.append("</g>")
    keys = "".join(f' <span class="{style}">■</span> {name}' for style, name in zip("ab", legend))
    return _figure(title, keys, shapes, _PLOT_HEIGHT, end, position_label)


def _load_map(report: Json) -> str:
    cpus, frames = report["cpus"], report["timeline"]
    if not cpus or not report["seconds"]:
        return ""
    row_height = max(2, min(20, 320 // len(cpus)))
    shapes = []
    for row, entry in enumerate(cpus):
        y = _TOP + row * row_height
        if row_height >= 13:
            shapes.append(_label(_LEFT - 8, y + row_height / 2 + 4, f"CPU {entry['cpu']}", "end"))
        elif row == 0 or entry["socket"] != cpus[row - 1]["socket"]:
            shapes.append(_label(_LEFT - 8, y + 10, f"socket {entry['socket']}", "end"))
        # Neighbours of one shade are one shape, which keeps the page of a large machine small.
        runs: list[list[float]] = []
        for frame in frames:
            shade = round(frame["cpu_load"][row], 1)
            if runs and runs[-1][2] == shade:
                runs[-1][1] += frame["seconds"]
            else:
                runs.append([frame["start"], frame["seconds"], shade])
        shapes += [
            f'<rect class="load" {_across(start, length, report["seconds"])} y="{y}" '
            f'height="{row_height - (row_height > 4)}" opacity="{max(shade, 0.04)}"/>'
            for start, length, shade in runs
        ]
    hint = " by any program; full colour is 100%"
    return _figure("Load of each CPU", hint, shapes, row_height * len(cpus), report["seconds"], _time_label(report))


def _across(start: float, length: float, end: float) -> str:
    return f'x="{_LEFT + _PLOT_WIDTH * start / end:.2f}" width="{_PLOT_WIDTH * length / end:.2f}"'


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, keys: str, shapes: list[str], height: int, end: float, label: Callable[[float], str]) -> str:
    step = _round_up(end / 8)
    places = (index * step for index in range(int(end / step) + 1))
    ticks = [_label(_LEFT + _PLOT_WIDTH * at / end, _TOP + height + 16, label(at), "middle") for at in places]
    return (
        f'<h2>{title} <small>{keys}</small></h2><svg role="img" aria-label="{title}" '
        f'viewBox="0 0 {_LEFT + _PLOT_WIDTH + 28} {_TOP + height + 22}">{"".join([*shapes, *ticks])}</svg>'
    )


def _rank_table(ranks: list[Json]) -> str:
    rows = []
    for rank in ranks:
        plan = rank["plan"]
        working = [thread["cpu"] for thread in rank["threads"] if thread["demand"] >= 0.2]
        states = [worker["state"] for worker in rank["workers"]]
        cells = (
            str(rank["rank"]),
            f"{plan['threads']} on {cpulist.render(plan['compute_cpus'])}" if plan else "no plan",
            f"{len(working)} on {cpulist.render(working)}" if working else "none",
            ", ".join(f"{states.count(s)} {name}" for s, name in WORKER_STATES.items() if s in states) or "none",
            f"{size(rank['rss_bytes'])}, {size(rank['remote_bytes'])} remote",
        )
        rows.append("<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    head = "".join(f"<th>{name}</th>" for name in ("Rank", "Threads planned", "Threads working", "Workers", "Memory"))
    return (
        f"<h2>Ranks <small>at the last sample</small></h2><table><tr>{head}</tr>{''.join(rows)}</table>" if rows else ""
    )
