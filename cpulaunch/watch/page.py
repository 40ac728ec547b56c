"""Lays out the charts of the HTML report, from the report's JSON. page.html draws them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from cpulaunch import cpulist
from cpulaunch.formatting import clock, percent, size, time_span
from cpulaunch.reports.pages import render
from cpulaunch.watch.frames import ACTIVE_DEMAND
from cpulaunch.watch.summary import worker_states

Json = dict[str, Any]
Label = Callable[[float], str]
_LEFT, _WIDTH, _HEIGHT, _TOP = 84, 856, 110, 8
_MAX_RANK_CHARTS = 8


class _Bar(NamedTuple):
    start: float
    length: float
    parts: Sequence[float]  # stacked from the bottom


class _Box(NamedTuple):
    style: str
    x: float
    width: float
    y: float
    height: float
    opacity: float = 1
    tip: str = ""


class _Chart(NamedTuple):
    title: str
    boxes: list[_Box]
    bottom: float
    x_labels: list[tuple[float, str]]
    y_labels: list[tuple[float, str]]
    legend: Sequence[str] = ()
    hint: str = ""
    grid: bool = True


def page(report: Json) -> str:
    when: Label = clock if report["seconds"] >= 100 else "{:.3g} s".format
    charts = [chart for rank in report["ranks"][:_MAX_RANK_CHARTS] for chart in _step_charts(report, rank, when)]
    charts += [_load_map(report, when), *_job_charts(report, when)]
    return render(
        "watch/page.html",
        report=report,
        charts=filter(None, charts),
        left=_LEFT,
        right=_LEFT + _WIDTH,
        active_demand=ACTIVE_DEMAND,
        id_list=cpulist.render,
        worker_states=worker_states,
    )


def _over_time(report: Json, names: Sequence[str], rank: int | None = None) -> list[_Bar]:
    """The named figures of one rank, or their sums over all ranks."""
    bars = []
    for frame in report["timeline"]:
        uses = [use for use in frame["ranks"] if rank in (None, use["rank"])]
        bars.append(_Bar(frame["start"], frame["seconds"], [sum(use[name] for use in uses) for name in names]))
    return bars


def _step_charts(report: Json, rank: Json, when: Label) -> list[_Chart | None]:
    who = f" of rank {rank['rank']}" if len(report["ranks"]) > 1 else ""
    legend = ("compute", "waiting for data")
    means = _over_time(report, ("compute_seconds", "wait_seconds"), rank["rank"])
    last = [_Bar(index, 0.8, (step - wait, wait)) for index, (step, wait) in enumerate(rank["last_steps"])]
    return [
        _bar_chart(f"Mean step time{who}", means, time_span, when, legend),
        _bar_chart(f"The last {len(last)} steps{who}, one by one", last, time_span, "{:.0f}".format, legend),
    ]


def _job_charts(report: Json, when: Label) -> list[_Chart | None]:
    throttled = [_Bar(frame["start"], frame["seconds"], [frame["throttled"]]) for frame in report["timeline"]]
    in_use = _over_time(report, ("trainer_cpus", "worker_cpus"))
    disk = _over_time(report, ("disk_bytes_per_s",))
    return [
        _bar_chart("CPUs in use by the job", in_use, "{:.3g}".format, when, ("training", "loader workers")),
        _bar_chart("Threads queueing for a CPU", _over_time(report, ("queued_threads",)), "{:.3g}".format, when),
        _bar_chart("Page faults per second", _over_time(report, ("page_faults_per_s",)), "{:,.0f}".format, when),
        _bar_chart("Read from storage per second", disk, size, when) if _peak(disk) >= 2**20 else None,
        _bar_chart("Quota periods throttled", throttled, percent, when),
    ]


def _peak(bars: Sequence[_Bar]) -> float:
    return max((sum(bar.parts) for bar in bars), default=0)


def _round_up(value: float) -> float:
    """To a number that reads well on an axis."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 5, 10) if step * unit >= value * 0.999)


def _across(start: float, length: float, end: float) -> tuple[float, float]:
    return _LEFT + _WIDTH * start / end, _WIDTH * length / end


def _x_labels(end: float, label: Label) -> list[tuple[float, str]]:
    step = _round_up(end / 8)
    return [(_LEFT + _WIDTH * index * step / end, label(index * step)) for index in range(int(end / step) + 1)]


def _bar_chart(
    title: str, bars: list[_Bar], value: Label, position: Label, legend: Sequence[str] = ()
) -> _Chart | None:
    if _peak(bars) <= 0:
        return None
    peak, end = 2 * _round_up(_peak(bars) / 2), bars[-1].start + bars[-1].length
    boxes = []
    for bar in bars:
        y, tip = float(_TOP + _HEIGHT), f"{position(bar.start)}: {' + '.join(map(value, bar.parts))}"
        for style, part in zip(("lower", "upper"), bar.parts):
            y -= (height := _HEIGHT * part / peak)
            boxes.append(_Box(style, *_across(bar.start, bar.length, end), y, height, tip=tip))
    scale = [(_TOP + _HEIGHT * (1 - share), value(peak * share) if share else "0") for share in (0, 0.5, 1)]
    return _Chart(title, boxes, _TOP + _HEIGHT, _x_labels(end, position), scale, legend)


def _load_map(report: Json, when: Label) -> _Chart | None:
    cpus, end = report["cpus"], report["seconds"]
    if not cpus or not end:
        return None
    height = max(2, min(20, 320 // len(cpus)))
    boxes, names = [], []
    for row, entry in enumerate(cpus):
        y = _TOP + row * height
        if height >= 13:
            names.append((y + height / 2, f"CPU {entry['cpu']}"))
        elif row == 0 or entry["socket"] != cpus[row - 1]["socket"]:
            names.append((y + 6, f"socket {entry['socket']}"))
        # Neighbours of one shade are one box, which keeps the page of a large machine small.
        shaded = ((round(frame["cpu_load"][row], 1), frame) for frame in report["timeline"])
        for shade, run in groupby(shaded, key=lambda pair: pair[0]):
            frames = [frame for _, frame in run]
            across = _across(frames[0]["start"], sum(frame["seconds"] for frame in frames), end)
            boxes.append(_Box("load", *across, y, height - (height > 4), max(shade, 0.04)))
    bottom, hint = _TOP + height * len(cpus), "by any program; full colour is 100%"
    return _Chart("Load of each CPU", boxes, bottom, _x_labels(end, when), names, hint=hint, grid=False)
