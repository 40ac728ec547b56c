"""The live view, as lines of styled text that fit a given room."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from cpulaunch import cpulist
from cpulaunch.formatting import clock, counted, percent, printable, size
from cpulaunch.model import Core
from cpulaunch.watch import summary
from cpulaunch.watch.diagnose import Verdict
from cpulaunch.watch.frames import Frame, RankView, Tally, ratio, total
from cpulaunch.watch.job import History, WatchedJob

_BLOCKS = " ▁▂▃▄▅▆▇█"
_LABEL = 10
_METER = 19
_COMPUTE, _WAITING = "cyan", "yellow"
_WORKER_MARKS = {"busy": ("●", "green"), "idle": ("○", "dim"), "disk": ("◆", _WAITING)}
_MAX_MARKS = 32


def compose(history: History, verdict: Verdict, columns: int, room: int) -> list[Text]:
    """At most `room` lines: the fullest form that fits."""
    frame = history.recent[-1]
    head = [_title(history, columns), *_sockets(history, frame, columns)][: max(2, room // 2)]
    foot = [*_quota(history.job, frame), *_findings(history, verdict)][: room // 3]
    room -= len(head) + len(foot)
    lately = total(list(history.recent)[-5:])
    views = list(history.views.values())
    for spark_rows in (3, 1):
        body = [line for view in views for line in _rank(history.job, view, lately, columns, spark_rows)]
        if len(body) <= room:
            return head + body + foot
    body = [_rank_in_brief(history.job, view, lately) for view in views]
    if len(body) > room:
        body[room - 1 :] = [_row("", (f"and {len(body) - room + 1} more ranks", "dim"))]
    return head + body + foot


def ansi_lines(lines: Sequence[Text], columns: int) -> list[str]:
    output = io.StringIO()
    console = Console(file=output, force_terminal=True, color_system="standard", width=columns, height=len(lines))
    console.print(Text("\n").join(lines), no_wrap=True, overflow="ellipsis")
    return output.getvalue().splitlines()


def _row(label: str, *parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble((label.ljust(_LABEL), "bold" if label[:1] != " " else ""), *parts)


def _title(history: History, columns: int) -> Text:
    time = f" {clock(history.seconds)} ──"
    name = Text(f" {printable(history.job.command)} ")
    name.truncate(columns - 16 - len(time), overflow="ellipsis")
    rule = "─" * (columns - 12 - name.cell_len - len(time))
    return Text.assemble(("── ", "dim"), ("cpulaunch", "bold"), name, (rule + time, "dim"))


def _sockets(history: History, frame: Frame, columns: int) -> list[Text]:
    """The job's CPUs are green; the others, where there is room for them, grey."""
    job = history.job
    ours = job.all_cpus(history.views.values())
    lines = []
    for socket, group in groupby(job.machine.cores, key=lambda core: core.socket):
        cores = list(group)
        cpus = [cpu for core in cores for cpu in core.cpus]
        if ours.isdisjoint(cpus) and len(job.machine.cores) > 2 * len(cores):
            continue
        fits = len(cpus) * _METER <= 2 * (columns - _LABEL)
        rows = _meters(cpus, frame, ours, columns) if fits else _columns(cores, frame, ours, columns)
        lines += [_row("" if index else f"socket {socket}", row) for index, row in enumerate(rows)]
    return lines


def _meters(cpus: list[int], frame: Frame, ours: frozenset[int], columns: int) -> list[Text]:
    meters = []
    for cpu in cpus:
        filled = round(frame.load(cpu) * 9)
        bar = ("━" * filled, "green" if cpu in ours else "white"), ("━" * (9 - filled), "bright_black")
        meters.append(Text.assemble(f"{cpu:<2} ", *bar, f"{percent(frame.load(cpu)):>5}  "))
    across = (columns - _LABEL) // _METER
    return [Text().join(meters[start : start + across]) for start in range(0, len(meters), across)]


def _columns(cores: list[Core], frame: Frame, ours: frozenset[int], columns: int) -> list[Text]:
    """A bar per CPU: cores from left to right, and each one's hyperthreads below each other."""
    across = columns - _LABEL - 5
    rows = []
    for start in range(0, len(cores), across):
        part = cores[start : start + across]
        for sibling in range(max(len(core.cpus) for core in part)):
            cpus = [core.cpus[sibling] if sibling < len(core.cpus) else None for core in part]
            row = Text()
            for cpu in cpus:
                level = 0 if cpu is None else max(1, round(frame.load(cpu) * 8))
                row.append(_BLOCKS[level], "green" if cpu in ours else "bright_black")
            loads = [frame.load(cpu) for cpu in cpus if cpu is not None]
            rows.append(row.append(f"{percent(sum(loads) / len(loads)):>5}"))
    return rows


def _rank(job: WatchedJob, view: RankView, lately: Frame, columns: int, spark_rows: int) -> list[Text]:
    where = f"pid {view.pid} · CPUs {cpulist.render(job.cpus_of(view))} · {_memory(job, view)}"
    lines = [_row(f"rank {view.rank}", where), _row("  threads", _threads(job, view))]
    if view.workers:
        on = cpulist.render(worker.cpu for worker in view.workers)
        states = f" {summary.worker_states(worker.state for worker in view.workers)} · on {on}"
        lines.append(_row("  workers", _worker_marks(view), states))
    if shards := summary.shard_balance(lately.ranks.get(view.rank, Tally())):
        times = view.loop.shard_seconds if view.loop else ()
        bars = "".join(_BLOCKS[max(1, round(ratio(seconds, max(times)) * 8))] for seconds in times)
        lines.append(_row("  shards", (bars, _COMPUTE), " " * bool(bars) + shards))
    if view.loop and view.loop.recent:
        lines.append(_row("  steps", _step_figures(view, lately)))
        lines += [_row("", row) for row in sparkline(view.loop.recent[_LABEL + 1 - columns :], spark_rows)]
    return lines


def _rank_in_brief(job: WatchedJob, view: RankView, lately: Frame) -> Text:
    line = _row(f"rank {view.rank}", f"{counted(len(view.active_threads), 'thread')} ", _worker_marks(view), " ")
    if job.misplaced(view):
        line.append("off the plan ", "red")
    if view.loop and view.loop.recent:
        line.append(sparkline(view.loop.recent[-12:], 1)[0]).append(" ").append(_step_figures(view, lately))
    return line


def _memory(job: WatchedJob, view: RankView) -> str:
    placed, remote = sum(view.bytes_by_node.values()), job.remote_bytes(view)
    if not placed:
        return f"memory {size(view.rss_bytes)}" + (", all local" if len(job.machine.nodes) < 2 else "")
    return f"memory {size(placed - remote)} local, {size(remote)} remote"


def _threads(job: WatchedJob, view: RankView) -> Text:
    share = job.share(view)
    working = sorted(view.active_threads, key=lambda thread: thread.cpu)
    line = Text()
    for thread in working[:_MAX_MARKS]:
        outside = share is not None and thread.cpu not in share.cpus
        line.append(_BLOCKS[max(1, round(thread.load * 8))], "red" if outside else _COMPUTE)
    on = f" on {cpulist.render(thread.cpu for thread in working)}" if working else ""
    line.append(f"{' ' * bool(working)}{len(working)} working{on}")
    if share:
        planned = f"on {cpulist.render(share.compute_cpus)}" if share.pinned else "unpinned"
        line.append(f" · plan: {share.threads} {planned}", "dim")
    if misplaced := job.misplaced(view):
        line.append(f" · {misplaced} off the plan", "red")
    return line


def _worker_marks(view: RankView) -> Text:
    return Text.assemble(*(_WORKER_MARKS[worker.state] for worker in view.workers[:_MAX_MARKS]))


def _step_figures(view: RankView, lately: Frame) -> Text:
    use = lately.ranks.get(view.rank, Tally())
    if not use.steps and view.loop:  # steps that outlast the last few samples
        seconds, wait = view.loop.recent[-1]
        use = Tally(steps=1, step_seconds=seconds, wait_seconds=wait)
    line = Text(summary.step_split(use))
    line.highlight_regex(r"(?<== )[^+]+", _COMPUTE)
    line.highlight_regex(r"(?<=\+ ).+", _WAITING)
    return line


def sparkline(steps: Sequence[tuple[float, float]], rows: int) -> list[Text]:
    """A bar per step, compute below and waiting above. One giant step is cut off, not scaled to."""
    lengths = sorted(seconds for seconds, _ in steps)
    top = min(lengths[-1], 2 * lengths[len(lengths) * 9 // 10]) or 1.0
    lines = []
    for row in reversed(range(rows)):
        cells = []
        for seconds, wait in steps:
            height = min(rows, seconds / top * rows)
            filled = min(1.0, max(0.0, height - row))
            level = max(math.ceil(filled * 8 - 0.5), row == 0)
            compute_top = height * (1 - wait / seconds) if seconds else height
            cells.append((_BLOCKS[level], _WAITING if row + filled / 2 > compute_top else _COMPUTE))
        runs = groupby(cells, key=lambda cell: cell[1])
        lines.append(Text.assemble(*(("".join(cell[0] for cell in run), style) for style, run in runs)))
    return lines


def _quota(job: WatchedJob, frame: Frame) -> list[Text]:
    if not job.cpu_quota:
        return []
    state = (f"throttled in {percent(frame.throttled_share)} of periods", "red")
    return [_row("quota", f"{job.cpu_quota:g} CPUs · ", state if frame.throttled_periods else "not throttled")]


def _findings(history: History, verdict: Verdict) -> list[Text]:
    if not verdict.findings:
        return [_row("verdict", ("no problem found", "green") if verdict.judged else ("watching…", "dim"))]
    return [
        _row(
            "" if index else "verdict",
            (summary.titled(finding, history), _WAITING),
            " → " if finding.flags else "",
            (finding.flags, "bold"),
        )
        for index, finding in enumerate(verdict.findings)
    ]
