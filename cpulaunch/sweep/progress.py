"""Follows the record, and so the runs of all nodes: a live table on a terminal, or a line for each run in a log."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter

from cpulaunch.formatting import clock, printable, time_span
from cpulaunch.launch.ranks import how_it_ended
from cpulaunch.launch.supervisor import Supervisor
from cpulaunch.reports.tables import plain_table, result_console
from cpulaunch.sweep.logs import lines_from_the_end
from cpulaunch.sweep.record import FAILED, OK, RUNNING, WAITING, Record
from cpulaunch.sweep.results import settings_text
from cpulaunch.sweep.spec import Sweep

_REFRESH_SECONDS = 0.5
_LINES_BESIDE_ROWS = 5


class Progress:
    def __init__(self, supervisor: Supervisor, sweep: Sweep, record: Record, quiet: bool) -> None:
        self._supervisor, self._sweep, self._record, self._quiet = supervisor, sweep, record, quiet
        self._sink = supervisor.output.stderr
        self._is_live = self._sink.is_terminal and not quiet and os.environ.get("TERM") != "dumb"
        self._seen, self._began = len(record.changed), time.monotonic()
        self._statuses = dict.fromkeys(sweep.to_do, WAITING)
        self._running: dict[int, None] = {}  # in the order of their start
        self._counts = Counter({WAITING: len(sweep.to_do), OK: len(sweep.runs) - len(sweep.to_do)})
        supervisor.call_every(_REFRESH_SECONDS, self._update)

    def close(self) -> None:
        self._erase()
        self._is_live = False
        self._update()

    def _update(self) -> None:
        record = self._record
        with contextlib.suppress(OSError):  # the worker says so
            record.refresh()
            for run in record.changed[self._seen :]:
                self._seen += 1
                if self._statuses.get(run) not in (None, record.status(run)):
                    self._note(run, record.status(run))
            # Not from the background, where it would draw over the user's shell.
            if self._is_live and not self._sink.backlog and self._is_in_foreground():
                self._draw(self._table())

    def _is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._sink.descriptor) == self._supervisor.foreground
        except OSError:
            return True

    def _note(self, run: int, status: str) -> None:
        self._counts.update({self._statuses[run]: -1, status: 1})
        self._statuses[run] = status
        self._running.pop(run, None)
        entry, label = self._record.runs[run], f"run {run} ({settings_text(self._sweep.runs[run])[:200]})"
        if status == RUNNING:
            self._running[run] = None
        elif self._sweep.task and entry.get("task") != self._sweep.task[0]:
            return  # that task's own output tells of it
        elif status == FAILED:
            self._erase()
            ending = how_it_ended(entry.get("exit_status") or 1)
            self._supervisor.say(f"{label} {ending}; {self._record.log(run)} ends: {self._last_line(run)}")
        elif status == OK and not (self._is_live or self._quiet):
            done = f"{self._counts[OK]} of {len(self._sweep.runs)} done"
            self._supervisor.say(f"{label} took {time_span(entry.get('seconds') or 0)}; {done}")

    def _last_line(self, run: int) -> str:
        lines = lines_from_the_end(self._record.log(run), self._record.log_start(run))
        return printable(next(lines, "(empty)").strip()[:200])

    def _table(self) -> list[str]:
        columns, rows = os.get_terminal_size(self._sink.descriptor)
        columns, rows = columns or 80, rows or 24
        table = plain_table(["run", "parameters", "where", "time", "last line"], left=[1, 2, 4])
        for run in list(self._running)[: max(rows - _LINES_BESIDE_ROWS, 1)]:
            entry = self._record.runs[run]
            where = f"{entry.get('host')}:" * (self._sweep.nodes > 1) + str(entry.get("cpus"))
            spent = clock(time.time() - (entry.get("started") or 0))
            parameters = settings_text(self._sweep.runs[run])[: columns // 3]
            table.add_row(str(run), parameters, printable(where), spent, self._last_line(run))
        console = result_console(stderr=True)
        rendered = console.render_lines(table, console.options.update_width(1000), pad=False)
        counts = ", ".join(f"{count} {status}" for status, count in sorted(self._counts.items()) if count)
        lines = [f"{counts}, after {clock(time.monotonic() - self._began)}"]
        return lines + ["".join(segment.text for segment in line).rstrip() for line in rendered]

    def _erase(self) -> None:
        if self._sink.open_line is self:
            self._draw([])

    def _draw(self, lines: list[str]) -> None:
        """Long lines are cut. The cursor goes back to the first, so that a message takes the table's place."""
        sink = self._sink
        text = "\x1b[K\n".join(lines) + "\x1b[J\x1b[?7h\r" + "\x1b[A" * (len(lines) - 1)
        sink.write(b"\r\x1b[?7l" + text.encode(errors="replace"))
        sink.open_line, sink.redrawing = self if lines else None, True
