"""One synchronous loop that relays output, forwards signals, reaps, and reports the first failure."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cpulaunch.launch import old_tree as tree
from cpulaunch.launch.child import Child, spawn
from cpulaunch.launch.echoes import Echoes
from cpulaunch.launch.failure import Death, FirstFailure
from cpulaunch.launch.logs import open_logs
from cpulaunch.process.output import BACKLOG_BYTES, Stream, open_sinks
from cpulaunch.settings import Settings

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
ABORT = 0  # an order that is no signal
# Output that a stalled reader has not taken is given up this long after a stop signal.
_FLUSH_SECONDS = 2.0
_ORPHAN_POLL_SECONDS = 0.2
_LINGER_SECONDS = 1.0


class Outcome(NamedTuple):
    status: int
    summary: str = ""  # of the first failure
    signalled: bool = False  # a signal was forwarded, so a restart would go against someone's wish


@dataclass
class _Running:
    child: Child
    pid: int
    streams: list[Stream]
    status: int | None = None
    orphans: list[int] = field(default_factory=list)  # Pythons that outlive their wrapper
    signalled: set[int] = field(default_factory=set)

    @property
    def alive(self) -> bool:
        return self.status is None or bool(self.orphans)


class Supervisor:
    """Must be the only parent in its process: it reaps every child. See `launch.keeper`."""

    def __init__(
        self, settings: Settings, orders: int, on_failure: Callable[[int, str], None], in_batch_job: bool
    ) -> None:
        self._settings, self._orders, self._on_failure = settings, orders, on_failure
        self._echoes = Echoes(in_batch_job)
        self._selector = selectors.DefaultSelector()
        self._wake, self._waker = os.pipe()
        self._sinks = open_sinks(self._waker)
        self._running: list[_Running] = []
        self._paused: dict[int, Stream] = {}
        self._failure = FirstFailure()
        self._kill_at: float | None = None
        self._stop_signals: list[int] = []
        self._signalled = self._aborted = self._told_to_stop = False

    def run(self, children: Sequence[Child], attempt: int) -> Outcome:
        for descriptor in (self._wake, self._waker):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        # Signals count only as orders: schedulers send them to every process, ours included.
        handled = [signal.SIGCHLD, *(n for n in FORWARDED if signal.getsignal(n) != signal.SIG_IGN)]
        for number in handled:
            signal.signal(number, lambda *_: None)
        self._selector.register(self._wake, selectors.EVENT_READ)
        self._selector.register(self._orders, selectors.EVENT_READ)
        try:
            self._start(children, handled, attempt)
            while any(running.alive for running in self._running):
                self._turn()
            self._linger()
        finally:
            tree.kill_descendants()
        self._finish_output()
        return Outcome(self._failure.status, self._failure.summary, self._signalled)

    def _start(self, children: Sequence[Child], handled: Sequence[int], attempt: int) -> None:
        logs = [open_logs(self._settings.log_dir, child.label, attempt) for child in children]
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        for child, files in zip(children, logs):
            pid, descriptors = spawn(child, handled, self._settings.quiet or bool(self._running))
            streams = [Stream(sink if child.shown else None, child.tag, log) for sink, log in zip(self._sinks, files)]
            self._running.append(_Running(child, pid, streams))
            for descriptor, stream in zip(descriptors, streams):
                self._selector.register(descriptor, selectors.EVENT_READ, stream)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)

    def _turn(self, longest: float | None = None) -> None:
        streams = [stream for running in self._running for stream in running.streams]
        times = [
            self._kill_at,
            self._echoes.next_at,
            self._failure.decide_at,
            *(stream.flush_at for stream in streams),
        ]
        waits = [max(moment - time.monotonic(), 0) for moment in times if moment is not None]
        waits += [_ORPHAN_POLL_SECONDS] if any(running.orphans for running in self._running) else []
        for key, _ in self._selector.select(min([*waits, *filter(None, [longest])], default=None)):
            if key.fd == self._wake:
                self._echoes.received(os.read(self._wake, 4096), time.monotonic())
            elif key.fd == self._orders:
                self._obey(os.read(self._orders, 256))
            else:
                self._relay(key.fd, key.data)
        self._reap()
        now = time.monotonic()
        for number in self._echoes.due(now):
            self._send(number)
        for stream in streams:
            if stream.flush_at is not None and stream.flush_at <= now:
                stream.flush()
        for descriptor, stream in list(self._paused.items()):
            if stream.sink and stream.sink.backlog <= BACKLOG_BYTES:
                self._selector.register(descriptor, selectors.EVENT_READ, self._paused.pop(descriptor))
        ended = not any(running.alive for running in self._running)
        if self._failure.decide(now, ended):
            self._on_failure(self._failure.status, self._failure.summary)
            self._stop()
        if self._kill_at is not None and self._kill_at <= now:
            self._kill_at = None
            if alive := [running.child.label for running in self._running if running.alive]:
                self._say(
                    f"killing {', '.join(alive)}; --grace {self._settings.grace:g}s sets how long a stop may take"
                )
            tree.send(tree.descendants(os.getpid()), signal.SIGKILL)

    def _relay(self, descriptor: int, stream: Stream, pause: bool = True) -> bool:
        """Whether there may be more to read at once."""
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # how a pseudo-terminal ends
        if data:
            stream.feed(data)
        if not data or (pause and stream.sink and stream.sink.backlog > BACKLOG_BYTES):
            with contextlib.suppress(KeyError):
                self._selector.unregister(descriptor)
            self._paused.update({descriptor: stream} if data else {})
        return bool(data)

    def _obey(self, orders: bytes) -> None:
        if not orders:
            self._selector.unregister(self._orders)
        for number in orders or [signal.SIGKILL]:
            self._told_to_stop |= number in (*STOPPING, signal.SIGKILL)
            if number == ABORT:
                self._aborted = True
                self._stop()
            elif number in (signal.SIGTSTP, signal.SIGCONT):
                pause = signal.SIGSTOP if number == signal.SIGTSTP else signal.SIGCONT
                tree.send(tree.descendants(os.getpid()), pause)
            elif number == signal.SIGKILL or (number == signal.SIGINT and number in self._stop_signals):
                # The launcher is dead, or a second Ctrl-C has no patience for --grace.
                self._stop_signals.append(number)
                tree.send(tree.descendants(os.getpid()), signal.SIGKILL)
            else:
                self._signalled = True
                self._forward(number)

    def _forward(self, number: int) -> None:
        if number in STOPPING:
            if not self._stop_signals:
                self._kill_at = time.monotonic() + self._settings.grace
            self._stop_signals.append(number)
        self._echoes.ordered(number, time.monotonic())

    def _send(self, number: int) -> None:
        table = tree.process_table()
        for running in self._running:
            targets = tree.signal_targets(running.pid, table) if running.status is None else running.orphans
            tree.send(targets, number)
            running.signalled.update(targets)

    def _stop(self) -> None:
        if not self._stop_signals:
            self._forward(signal.SIGTERM)

    def _reap(self) -> None:
        shells: set[int] = set()
        exits = dict(tree.reap(shells))
        for running in self._running:
            if running.pid in exits and running.status is None:
                running.status = tree.shell_status(exits[running.pid])
                # A wrapper dies of a scheduler's signal at once, while its Python is still saving. But
                # the Pythons that a dead Python leaves are only its workers.
                if running.pid in shells and -os.waitstatus_to_exitcode(exits[running.pid]) in FORWARDED:
                    running.orphans = tree.pythons_of(running.pid)
                    if running.pid in running.signalled:  # it started a Python just as we looked for one
                        tree.send(set(running.orphans) - running.signalled, running.status - 128)
                if not running.orphans:
                    self._ended(running, running.status)
            elif running.orphans:
                statuses = [tree.shell_status(exits[pid]) for pid in running.orphans if pid in exits]
                running.orphans = [pid for pid in running.orphans if pid not in exits and tree.exists(pid)]
                if not running.orphans:
                    self._ended(running, max(statuses, default=running.status or 0))

    def _ended(self, running: _Running, status: int) -> None:
        if status and not self._aborted:
            expected = status - 128 in self._stop_signals or (
                status == 128 + signal.SIGKILL and bool(self._stop_signals)
            )
            self._failure.add(Death(running.child.label, status, running.streams, expected))

    def _linger(self) -> None:
        """Helpers such as `tee` or a log uploader get a moment to finish after the last rank."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while not self._failure.status and tree.descendants(os.getpid()) and time.monotonic() < deadline:
            self._turn(longest=0.02)

    def _finish_output(self) -> None:
        registered = {key.fd: key.data for key in self._selector.get_map().values() if key.data}
        for descriptor, stream in {**registered, **self._paused}.items():
            while self._relay(descriptor, stream, pause=False):
                pass
        for running in self._running:
            for stream in running.streams:
                stream.close()
        if report := self._failure.report():
            self._say(report)
        self._paused.clear()
        patience = _FLUSH_SECONDS
        while any(sink.backlog for sink in self._sinks) and patience > 0:
            self._turn(longest=0.005)
            patience -= 0.005 if self._told_to_stop else 0

    def _say(self, text: str) -> None:
        sink = self._sinks[1]
        sink.write(sink.end_line() + f"cpulaunch: {text}\n".encode(errors="backslashreplace"))
