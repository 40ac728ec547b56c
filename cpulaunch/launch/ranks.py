"""One node's ranks: they start together, and the first failure stops them all."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

from cpulaunch._hook import EXIT_SOLO
from cpulaunch.errors import DISK_FULL, UserError, explained, shown
from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job
from cpulaunch.launch.scripts import Script, Scripts
from cpulaunch.launch.supervisor import Supervisor
from cpulaunch.model import LOOPBACK, RankGroup
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from cpulaunch.process import signals, tree
from cpulaunch.process.child import Command, allow_children
from cpulaunch.process.output import Stream
from cpulaunch.process.ports import master_port
from cpulaunch.settings import Settings
from cpulaunch.settings.option import split_endpoint

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Connection was likely closed")
# A rank that fails closes its connections first and exits last, so its peers can die before it does.
_CAUSE_SECONDS = 5.0
_LINGER_SECONDS = 1.0
_LINGER_POLL_SECONDS = 0.02


def _oom_kills() -> int:
    return Cgroups(Root()).oom_kills() or 0


def how_it_ended(status: int) -> str:
    by_signal = status - 128 in set(signal.Signals)
    return f"was killed by {signal.Signals(status - 128).name}" if by_signal else f"exited with status {status}"


class Failure(NamedTuple):
    label: str
    status: int
    streams: Sequence[Stream]
    expected: bool  # it died of a stop signal that we passed on
    out_of_memory: bool

    @property
    def last_lines(self) -> list[str]:
        return next(filter(None, (stream.last_lines() for stream in reversed(self.streams))), [])

    @property
    def lost_a_peer(self) -> bool:
        ours = self.status in (1, 128 + signal.SIGABRT)
        return ours and any(mark in line for line in self.last_lines for mark in _LOST_PEER)

    @property
    def summary(self) -> str:
        text = f"{self.label} {how_it_ended(self.status)}"
        if self.out_of_memory and not self.expected:
            victim = "" if self.status == 128 + signal.SIGKILL else " after another process was killed"
            text += f"{victim}: out of memory (OOM kill); ask for more memory, or use a smaller batch or fewer workers"
        return text + (" after losing a peer" if self.lost_a_peer else "")

    @property
    def report(self) -> str:
        lines = self.last_lines
        return "\n  | ".join([self.summary + ("; its last lines:" if lines else ""), *lines])


class Ranks:
    """Runs them once, and leaves no process behind. Without a `group` they are independent instances."""

    def __init__(
        self,
        supervisor: Supervisor,
        job: Job,
        group: RankGroup | None,
        attempt: int,
        on_failure: Callable[[Failure], None] | None = None,
        on_end: Callable[[int], None] | None = None,
    ) -> None:
        """`on_failure` is called as soon as the first is known, and `on_end` with the status."""
        self._supervisor, self._job, self._group = supervisor, job, group
        self._on_failure, self._on_end = on_failure, on_end
        self._oom_kills = _oom_kills()
        self._streams: list[Stream] = []
        self._temporary_files: list[str] = []
        self._failures: list[Failure] = []
        self._first: Failure | None = None
        self._aborted = False
        self.scripts = Scripts(supervisor, job.settings.grace)
        self.status: int | None = None
        allow_children(len(job.plan.ranks))
        commands = [self._command(index, attempt) for index in range(len(job.plan.ranks))]
        try:
            for command in commands:
                self.scripts.start(command, self._ended)
        except UserError:
            self._aborted, self._on_end = True, None
            self.scripts.signal(signal.SIGKILL)
            raise

    def abort(self) -> None:
        """Stops them for a cause that lies elsewhere, so their deaths are no failures."""
        self._aborted = True
        self.scripts.stop()

    def _command(self, index: int, attempt: int) -> Command:
        job, group, output = self._job, self._group, self._supervisor.output
        settings, ranks, rank = job.settings, job.plan.ranks, job.plan.ranks[index]
        number = group.first_rank + index if group else rank.rank
        label = f"{'instance' if job.plan.mode == 'instances' else 'rank'} {number}"
        # Behind a pipe, Python would hold its output back.
        variables = {"PYTHONUNBUFFERED": job.environ.get("PYTHONUNBUFFERED", "1")}
        if group:
            variables.update(group.variables(index, len(ranks), settings.role, settings.max_restarts))
            variables["TORCHELASTIC_ERROR_FILE"] = self._error_file(number)
        environment = job.environment(rank, {**variables, **job.extra_env})
        tag = f"[{number}] " if settings.tag and (group.size if group else len(ranks)) > 1 else ""
        is_shown = settings.show_ranks is None or index in settings.show_ranks
        logs = self._open_logs(label, attempt)
        out, err = (
            Stream(sink if is_shown else None, tag, log) for sink, log in zip((output.stdout, output.stderr), logs)
        )
        self._streams += [out, err]
        run = partial(execute, rank.argv, environment, rank, settings.quiet or index > 0)
        # DDP ranks share stdin, as under torchrun: any of them may be at a breakpoint.
        return Command(label, run, (0 if group or index == 0 else None, out, err))

    def _open_logs(self, label: str, attempt: int) -> list[BinaryIO | None]:
        """For stdout and stderr. They are appended to, so that no run costs an earlier one its log."""
        if (folder := self._job.settings.log_dir) is None:
            return [None, None]
        stem = os.path.join(folder, label.replace(" ", "") + (f".restart{attempt}" if attempt else ""))
        try:
            os.makedirs(folder, exist_ok=True)
            return [open(f"{stem}.{ending}", "ab", buffering=0) for ending in ("out", "err")]
        except OSError as error:
            if attempt or error.errno in DISK_FULL:  # nothing that the user has mistyped
                self._supervisor.output.report_lost_logs(folder, error)
                return [None, None]
            cause = explained(error) if isinstance(error, FileNotFoundError) else f"{error.strerror}; choose another"
            raise UserError(f"--log-dir: cannot write in {shown(folder, 200)}: {cause}") from None

    def _error_file(self, number: int) -> str:
        """Where torch's @record writes a traceback. The rank prints it too, so only --log-dir keeps the file."""
        job, name = self._job, f"rank{number}.error.json"
        if job.settings.log_dir:
            return os.path.join(os.path.abspath(job.settings.log_dir), name)
        folder = job.plan.ranks[0].env.get("TMPDIR") or job.environ.get("TMPDIR") or "/tmp"
        self._temporary_files.append(f"{folder}/{os.urandom(8).hex()}-{name}")
        return self._temporary_files[-1]

    def _ended(self, script: Script) -> None:
        status, stop_signals = signals.shell_status(script.code), self.scripts.stop_signals
        if status and not self._aborted and self._first is None:
            expected = bool(stop_signals) and status - 128 in (*stop_signals, signal.SIGKILL)
            if self._job.settings.requeue is not None:  # the hook ends a rank as if it had died of the warning
                expected |= self.scripts.signalled and status - 128 in signals.STOP_OR_WARNING
            out_of_memory = _oom_kills() > self._oom_kills
            self._failures.append(Failure(script.label, status, script.first.streams, expected, out_of_memory))
            self._supervisor.call_later(_CAUSE_SECONDS * self._failures[-1].lost_a_peer, self._name_the_cause)
        if not self.scripts.running:
            self._name_the_cause()
            self._finish(time.monotonic() + (0 if self._first else _LINGER_SECONDS))

    def _name_the_cause(self) -> None:
        if self._first is None and self._failures:
            self._first = min(self._failures, key=lambda failure: failure.lost_a_peer)
            if self._on_failure:
                self._on_failure(self._first)
            self.scripts.stop()

    def _finish(self, deadline: float) -> None:
        """Helpers such as `tee` or a log uploader get a moment to finish after the last rank."""
        supervisor = self._supervisor
        if time.monotonic() < deadline and tree.descendants(os.getpid(), sparing=supervisor.children):
            supervisor.call_later(_LINGER_POLL_SECONDS, partial(self._finish, deadline))
            return
        tree.kill_descendants(sparing=supervisor.children)
        supervisor.output.drain(self._streams, close=True)
        for path in self._temporary_files:
            with contextlib.suppress(OSError):
                os.remove(path)
        if self._first and not self._first.expected:
            supervisor.say(self._first.report)
        self.status = self._first.status if self._first else 0
        if self._on_end:
            self._on_end(self.status)


def run_on_one_node(job: Job, supervisor: Supervisor) -> int:
    settings, is_ddp = job.settings, job.plan.mode == "ddp"
    run_id = settings.rdzv_id or os.urandom(8).hex()
    if is_ddp:
        # Otherwise gloo and RPC listen on what the host's name resolves to, if it resolves.
        unset = {"GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"} - {*job.environ, *dict(settings.env)}
        job = job.with_env(dict.fromkeys(sorted(unset), "lo" if sys.platform.startswith("linux") else "lo0"))
    address, wanted_port = _master(settings)
    for attempt in range(settings.max_restarts + 1):
        with master_port(wanted_port) if is_ddp else contextlib.nullcontext(0) as port:
            size = len(job.plan.ranks)
            group = RankGroup(address, port, size, restart_count=attempt, run_id=run_id) if is_ddp else None
            ranks = Ranks(supervisor, job, group, attempt)
            supervisor.signal_job = ranks.scripts.signal
            supervisor.run_until(lambda: ranks.status is not None)  # noqa: B023
        if ranks.status in (0, EXIT_SOLO) or ranks.scripts.signalled or attempt == settings.max_restarts:
            break
        supervisor.say(f"restarting all ranks ({attempt + 1} of {settings.max_restarts})")
    return ranks.status or 0


def _master(settings: Settings) -> tuple[str, int | None]:
    """As under torchrun, the endpoint of a static rendezvous is where the ranks meet."""
    endpoint = settings.rdzv_endpoint
    if endpoint and not endpoint.startswith("/") and (settings.rdzv_backend or "static").lower() == "static":
        return split_endpoint(endpoint)
    return settings.master_addr or LOOPBACK, settings.master_port
