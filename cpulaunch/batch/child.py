"""The job as a child of this process, which receives its signals as a queue of events."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
from collections.abc import Callable, Collection

from cpulaunch.launch import old_tree as tree
from cpulaunch.watch.standin import run_to_status

_ORPHAN_POLL_SECONDS = 0.1


class Child:
    def __init__(self, run: Callable[[], int], signals: Collection[int]) -> None:
        self.status: int | None = None
        self._events: queue.SimpleQueue[int] = queue.SimpleQueue()  # its put is safe in a handler
        self._wrapper_killed = False
        caught = {*signals, signal.SIGCHLD}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, caught)
        tree.adopt_orphans()
        parent = os.getpid()
        # Such as a `tee` that the job script started before its exec.
        self._inherited = set(tree.descendants(parent))
        self.pid = os.fork()
        if self.pid == 0:
            tree.die_with_parent(signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os._exit(run_to_status(run) if os.getppid() == parent else 1)
        for number in caught:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda received, _: self._events.put(received))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, caught)

    def next_signal(self, timeout: float) -> int | None:
        """None when the time is up, or when a process has ended."""
        if self.status is not None:
            timeout = min(timeout, _ORPHAN_POLL_SECONDS)
        try:
            number = self._events.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None
        return None if number == signal.SIGCHLD else number

    def signals_within(self, seconds: float) -> list[int]:
        """Those already received, or else the next to come."""
        numbers: list[int] = []
        with contextlib.suppress(queue.Empty):
            while True:
                number = self._events.get(timeout=0 if numbers else seconds)
                numbers += [] if number == signal.SIGCHLD else [number]
        return numbers

    def _reap(self) -> None:
        shells: set[int] = set()
        for pid, status in tree.reap(shells):
            if pid == self.pid:
                self.status = tree.shell_status(status)
                self._wrapper_killed = os.WIFSIGNALED(status) and pid in shells

    def has_ended(self, stopping: bool) -> bool:
        """While `stopping`, a killed wrapper may have left a Python that is still saving."""
        self._reap()
        return self.status is not None and not (stopping and self._wrapper_killed and self._orphaned_pythons())

    def _orphaned_pythons(self) -> list[int]:
        table = tree.process_table()
        orphans = {pid for pid, process in table.items() if process.parent == os.getpid()} - self._inherited
        return [python for orphan in orphans for python in tree.pythons_of(orphan, table)]

    def send(self, number: int) -> None:
        targets = tree.signal_targets(self.pid) if self.status is None else []
        tree.send(targets or self._orphaned_pythons(), number)

    def kill_all(self) -> None:
        tree.kill_descendants(sparing=self._inherited)
