"""The user's processes under the supervisor: how signals reach them, and when each has ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import SIGNAL_ROUND_SECONDS, Child, Supervisor
from cpulaunch.process import signals, tree
from cpulaunch.process.child import Command

_RECENT_SECONDS = 5.0
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class Script:
    """One rank, instance or run."""

    label: str
    first: Child
    on_end: Callable[[Script], None] | None
    processes: list[Child]  # the first; after its death, the Pythons that it has left behind
    code: int = 0  # negative for a signal
    signalled: set[int] = field(default_factory=set)


class Scripts:
    def __init__(self, supervisor: Supervisor, grace: float | None, *, outlive_wrappers: bool = True) -> None:
        """With a `grace`, the scripts are killed that long after a stop signal."""
        self._supervisor, self._grace, self._outlive_wrappers = supervisor, grace, outlive_wrappers
        self._group: int | None = None
        self.running: list[Script] = []
        self.stop_signals: list[int] = []
        self.signalled = False  # so a restart would go against someone's wish

    def start(self, command: Command, on_end: Callable[[Script], None] | None = None) -> Script:
        first = self._supervisor.start(command, self._exited)
        self.running.append(Script(command.label, first, on_end, [first]))
        self._group = command.group
        # After all that start now, so that it sees no signal which one of them has missed.
        self._supervisor.call_later(0, partial(self._supervisor.detector.start, command.group))
        return self.running[-1]

    def signal(self, number: int) -> None:
        """Passes on a signal that the job has had."""
        impatient = number == signal.SIGINT and number in self.stop_signals and self._grace is not None
        if number == signal.SIGKILL or impatient:
            self.stop_signals.append(signal.SIGKILL)
            self.signalled = self._supervisor.stopping = True
            tree.send(self._processes(), signal.SIGKILL)
        elif number in (signal.SIGTSTP, signal.SIGCONT) and self._group is None:
            tree.send(self._processes(), signal.SIGSTOP if number == signal.SIGTSTP else number)
        else:
            self.signalled |= number in signals.STOP_OR_WARNING
            self._supervisor.stopping |= number in signals.STOP
            self._forward(number)

    def stop(self) -> None:
        if not self.stop_signals:
            self._forward(signal.SIGTERM)

    def _processes(self) -> list[int]:
        own = {child.pid for script in self.running for child in script.processes}
        return tree.descendants(os.getpid(), sparing=self._supervisor.children.keys() - own) if own else []

    def _forward(self, number: int) -> None:
        if number in signals.STOP:
            if not self.stop_signals and self._grace is not None:
                self._supervisor.call_later(self._grace, self._end_grace)
            self.stop_signals.append(number)
        self._supervisor.call_later(SIGNAL_ROUND_SECONDS, partial(self._send, number))

    def _send(self, number: int) -> None:
        if number == signal.SIGCONT:  # a second one does no harm, and a missed one leaves a script stopped
            tree.send(self._processes(), number)
            return
        had_it = self._supervisor.detector.has_seen(number)
        snapshot = tree.Snapshot()
        for script in self.running:
            targets = [pid for child in script.processes for pid in tree.signal_targets(child.pid, snapshot)]
            tree.send([] if had_it else targets, number)
            script.signalled.update(targets)
            if number in signals.STOP and not any(map(tree.has_torch, targets)):
                self._supervisor.call_later(_POLL_SECONDS, partial(self._stop_late_training, script, number))

    def _stop_late_training(self, script: Script, number: int) -> None:
        """A wrapper that was still starting may have swallowed the signal, and would train until it is killed."""
        targets = {pid for child in script.processes for pid in tree.signal_targets(child.pid)}
        if training := set(filter(tree.has_torch, targets)):
            tree.send(training - script.signalled, number)
            script.signalled |= training
        elif script in self.running:
            self._supervisor.call_later(_POLL_SECONDS, partial(self._stop_late_training, script, number))

    def _end_grace(self) -> None:
        if self.running:
            labels = ", ".join(script.label for script in self.running)
            self._supervisor.say(f"killing {labels}; --grace {self._grace:g}s sets how long a stop may take")
            tree.send(self._processes(), signal.SIGKILL)

    def _exited(self, child: Child) -> None:
        script = next((script for script in self.running if child in script.processes), None)
        if script is None:
            return
        script.processes.remove(child)
        # A shell that was killed has no status of its own, if its Python lives on.
        if child is script.first or script.first.is_signalled_shell:
            script.code = child.code or 0
        if self._outlive_wrappers and (child.was_shell or child.pid not in script.signalled):
            self._wait_for_orphans(script, child)
        if not script.processes:
            self._end(script)

    def _wait_for_orphans(self, script: Script, dead: Child) -> None:
        """A wrapper ends at once on a scheduler's signal, while the training behind it is still saving."""
        has_failed = dead.is_signalled_shell if dead.was_shell else dead.code
        for orphan, training in self._orphans(script).items():
            if has_failed or any(map(tree.has_torch, training)):
                script.processes.append(self._supervisor.adopt(orphan, self._exited))
                if dead.pid in script.signalled and dead.is_signalled_shell:  # it started a Python as we looked
                    tree.send(set(training) - script.signalled, -(dead.code or 0))
        if script.processes and not dead.is_signalled_shell:
            self._supervisor.call_later(2 * SIGNAL_ROUND_SECONDS, partial(self._end_unless_signalled, script))

    def _end_unless_signalled(self, script: Script) -> None:
        """Without a signal to the job, what died was no wrapper, and what it left are its helpers."""
        if script in self.running and time.monotonic() - self._supervisor.signalled_at > _RECENT_SECONDS:
            for child in script.processes:
                self._supervisor.children.pop(child.pid)
            self._end(script)

    def _orphans(self, script: Script) -> dict[int, list[int]]:
        """The processes that have fallen to us, each with the Pythons that train at or below it."""
        snapshot, found = tree.Snapshot(), {}
        other_groups = {other.first.pid for other in self.running if other is not script}
        for pid in snapshot.children(os.getpid(), sparing=self._supervisor.children):
            training = tree.training_processes(pid, snapshot)
            with contextlib.suppress(OSError):
                # A session of its own is a daemon's, unless a wrapper has made it for the training.
                is_daemon = os.getsid(pid) != os.getsid(0) and not any(map(tree.has_torch, training))
                if training and not is_daemon and os.getpgid(pid) not in other_groups:
                    found[pid] = training
        return found

    def _end(self, script: Script) -> None:
        self.running.remove(script)
        if script.on_end:
            script.on_end(script)


def run_one_process(job: Job, supervisor: Supervisor) -> int:
    """As near to an exec as can be: the script has the launcher's streams, process group and terminal."""
    rank = job.plan.ranks[0]
    scripts = Scripts(supervisor, None, outlive_wrappers=job.settings.requeue is not None)
    supervisor.signal_job = scripts.signal
    run = partial(execute, rank.argv, job.environment(rank), rank, job.settings.quiet)
    script = scripts.start(Command("the script", run, group=supervisor.foreground))
    supervisor.run_until(lambda: not scripts.running)
    return script.code
