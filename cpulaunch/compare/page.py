"""A report as one HTML file, with no scripts and nothing to fetch."""

from __future__ import annotations

import math
from html import escape

from cpulaunch.compare import cells
from cpulaunch.compare.analysis import Report, Row

WIDTH, LABELS, RIGHT, ROW_HEIGHT, AXIS = 900, 290, 30, 30, 44
LONGEST_LABEL = 38
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
:root { color-scheme: light dark; --faster: #1a8a4a; --slower: #d1432f; --other: #77808c; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; margin-bottom: 0 } h2 { font-size: 1.1em; margin-top: 2em }
h1, p, pre, dt { overflow-wrap: anywhere }
.quiet { color: var(--other) } .conclusion { font-size: 1.15em; font-weight: 600 }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: .35em .6em; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal }
pre { background: #8882; padding: .5em .8em; white-space: pre-wrap; user-select: all }
dd { margin: 0 } dd pre { margin: .2em 0 .8em }
svg { width: 100%; min-width: 640px; font-size: 13px } svg text { fill: currentColor }
.grid { stroke: var(--line) } .one { stroke: currentColor; stroke-dasharray: 4 3 }
.faster { color: var(--faster) } .slower { color: var(--slower) } .other { color: var(--other) }
.mark { fill: currentColor; stroke: currentColor; stroke-width: 2 } .run { fill: currentColor; opacity: .55 }
"""


def _colour(row: Row) -> str:
    return row.verdict if row.verdict in ("faster", "slower") else "other"


class _Plot:
    """One line for each row, over a shared horizontal axis."""

    def __init__(self, rows: list[Row], low: float, high: float, title: str) -> None:
        span = (high - low) or abs(high) or 1.0
        self.low, self.high = max(0.0, low - 0.05 * span), high + 0.05 * span
        self.rows, self.title = rows, title
        self.bottom = len(rows) * ROW_HEIGHT
        self.parts: list[str] = []

    def x(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(LABELS + share * (WIDTH - LABELS - RIGHT), 1)

    def y(self, row: Row) -> float:
        return (self.rows.index(row) + 0.5) * ROW_HEIGHT

    def upright(self, value: float, style: str) -> str:
        return f'<line class="{style}" x1="{self.x(value)}" x2="{self.x(value)}" y1="0" y2="{self.bottom}"/>'

    def dot(self, row: Row, value: float, style: str, hint: str, lift: float = 0) -> None:
        place = f'cx="{self.x(value)}" cy="{self.y(row) + lift}" r="4"'
        self.parts.append(f'<circle class="{style} {_colour(row)}" {place}><title>{escape(hint)}</title></circle>')

    def _ticks(self) -> list[float]:
        rough = (self.high - self.low) / 7
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * size for size in (1, 2, 5, 10) if power * size >= rough)
        return [step * number for number in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]

    def svg(self) -> str:
        frame = []
        for tick in self._ticks():
            frame.append(self.upright(tick, "grid"))
            frame.append(f'<text x="{self.x(tick)}" y="{self.bottom + 16}" text-anchor="middle">{tick:,g}</text>')
        for row in self.rows:
            name = row.name if len(row.name) <= LONGEST_LABEL else "…" + row.name[1 - LONGEST_LABEL :]
            label = f"<title>{escape(row.name)}</title>{escape(name)}"
            frame.append(f'<text x="{LABELS - 12}" y="{self.y(row) + 4}" text-anchor="end">{label}</text>')
        middle, title = (LABELS + WIDTH - RIGHT) / 2, escape(self.title)
        frame.append(f'<text x="{middle}" y="{self.bottom + 36}" text-anchor="middle">{title}</text>')
        size = f'viewBox="0 0 {WIDTH} {self.bottom + AXIS}" role="img" aria-label="{title}"'
        return f'<div class="wide"><svg {size}>{"".join(frame + self.parts)}</svg></div>'


def _ratio_plot(rows: list[Row], baseline: Row) -> str:
    ratios = [row.ratio for row in rows if row.ratio]
    # The interval of two or three pairs can be wide enough to flatten all else.
    low = min([1.0, *(ratio.low for ratio in ratios)])
    high = max([1.0, *(min(ratio.high, 2 * ratio.estimate) for ratio in ratios)])
    plot = _Plot(rows, low, high, f"speed, as a multiple of {baseline.name}")
    plot.parts.append(plot.upright(1.0, "one"))
    for row in rows:
        if row.ratio:
            ends = f'x1="{plot.x(row.ratio.low)}" x2="{plot.x(row.ratio.high)}"'
            plot.parts.append(f'<line class="mark {_colour(row)}" {ends} y1="{plot.y(row)}" y2="{plot.y(row)}"/>')
        plot.dot(row, cells.relative_speed(row) or 1.0, "mark", f"{cells.ratio(row)} {cells.interval(row)}")
    return plot.svg()


def _runs_plot(report: Report, rows: list[Row]) -> str:
    values = [value for row in rows for value in row.values.values()]
    better = "less" if report.results.method.is_cost else "more"
    plot = _Plot(rows, min(values), max(values), f"{report.unit} ({better} is better)")
    for row in rows:
        for number, value in row.values.items():
            plot.dot(row, value, "run", f"round {number + 1}: {cells.figure(value)}", lift=(number % 5 - 2) * 3)
    return plot.svg()


def _table(report: Report) -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(text)}</th>" for text in cells.headings(report)) + "</tr>"]
    for row in report.rows:
        texts = [escape(text) for text in cells.row_cells(row)]
        texts[0] += f'<br><small class="quiet">{escape(row.note)}</small>' if row.note else ""
        texts[4] = f'<b class="{_colour(row)}">{texts[4]}</b>'
        lines.append("<tr>" + "".join(f"<td>{text}</td>" for text in texts) + "</tr>")
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'


def to_html(report: Report) -> str:
    results = report.results
    measured = [row for row in report.rows if row.values]
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>cpulaunch compare: {escape(results.target)}</title><style>{STYLE}</style></head><body>",
        f"<h1>{escape(results.target)}</h1>",
        f'<p class="quiet">{escape(results.machine)} · {escape(results.started)}</p>',
        f'<p class="conclusion">{escape(report.conclusion)}</p>',
        f"<pre>{escape(report.winner.command)}</pre>" if report.winner else "",
        *(f"<p>{escape(remark)}</p>" for remark in report.remarks),
        _table(report),
        f'<p class="quiet">{escape(cells.how_measured(report))}</p>',
    ]
    if report.baseline:
        parts += ["<h2>Speed with its interval</h2>", _ratio_plot(measured, report.baseline)]
        parts += ["<h2>Every run</h2>", _runs_plot(report, measured)]
    parts.append("<h2>Commands</h2><dl>")
    parts += [f"<dt>{escape(row.name)}</dt><dd><pre>{escape(row.command)}</pre></dd>" for row in report.rows]
    return "\n".join([*parts, "</dl></body></html>\n"])
