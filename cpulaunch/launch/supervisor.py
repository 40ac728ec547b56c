"""The one loop of a job that is more than an exec. It starts and reaps children, relays output and keeps timers.

launcher                 relays its signals, and ends as the job ends
└─ supervisor            ranks, many nodes, --requeue and --watch are parts that share its loop
   ├─ the scripts
   ├─ signal detector
   └─ watcher, rendezvous process, ssh or srun: where the job needs them
"""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cpulaunch.errors import UserError
from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job
from cpulaunch.process import signals, tree
from cpulaunch.process.child import Command, relay_to_child, spawn
from cpulaunch.process.output import Relay, Stream

SIGNAL_ROUND_SECONDS = 0.2  # a scheduler signals a job's processes one by one
# Output that a stalled reader has not taken is given up this long after a stop signal.
_FLUSH_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 3600.0


class Part(Protocol):
    """Something that happens around a job's scripts. It is made in the launcher, and run in the supervisor."""

    job: Job  # with what the part adds

    def run(self, supervisor: Supervisor, inner: Callable[[], int]) -> int:
        """Calls `inner`, which returns when the scripts have ended. Exit codes are negative for a signal."""

    def clean_up(self) -> None:
        """Called in both processes, since either may be killed."""


class LauncherKilled(BaseException):
    """Leaves the loop, and every part that is waiting in it."""


@dataclass(eq=False)
class Child:
    pid: int
    on_exit: Callable[[Child], None] | None
    streams: Sequence[Stream] = ()
    code: int | None = None  # negative for a signal
    was_shell: bool = False

    @property
    def is_signalled_shell(self) -> bool:
        return self.was_shell and -(self.code or 0) in signals.STOP_OR_WARNING


def supervise(run: Callable[[Supervisor], int], parts: Sequence[Part] = ()) -> int:
    """Calls `run` in the supervisor, inside the parts, of which the first is the outermost."""
    foreground = os.getpgrp()

    def in_supervisor(launcher: socket.socket) -> int:
        supervisor = Supervisor(launcher, foreground)
        call: Callable[[], int] = partial(run, supervisor)
        for part in reversed(parts):
            call = partial(part.run, supervisor, call)
        left_running: Collection[int] = ()
        try:
            code = call()
            supervisor.flush()
            # What a lone script has left in the background stays, as under plain python.
            left_running = tree.Snapshot().children(os.getpid(), sparing=supervisor.children)
            return code
        except LauncherKilled:
            return -signal.SIGKILL
        except UserError:
            supervisor.flush()
            raise
        finally:
            tree.kill_descendants(sparing=left_running)
            for part in parts:
                part.clean_up()

    return relay_to_child(in_supervisor)


class Supervisor:
    """Callbacks run in the main thread, one at a time, while somebody is in `run_until`."""

    def __init__(self, launcher: socket.socket, foreground: int) -> None:
        self.foreground = foreground  # the launcher's process group; 0 if it lies outside our pid namespace
        self.children: dict[int, Child] = {}
        self.signal_job: Callable[[int], None] = lambda _: None  # set by whatever runs the scripts
        self.on_signal: Callable[[int], None] = lambda number: self.signal_job(number)  # a part may step in
        self.signalled_at = -math.inf  # when the launcher last had a stop or a warning
        self.stopping = False
        self.detector = SignalDetector(self)
        self._launcher = launcher
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._posted: collections.deque[Callable[[], object]] = collections.deque()
        self._selector = selectors.DefaultSelector()
        wake, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self.output = Relay(self._selector, self._waker)
        self.say = self.output.say
        self._selector.register(wake, selectors.EVENT_READ, partial(os.read, wake, 4096))
        self._selector.register(launcher, selectors.EVENT_READ, self._hear_launcher)
        # Signals count only when the launcher relays them.
        signals.survive([signal.SIGCHLD])
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # we write to the terminal from the background
        if foreground:
            os.setpgid(0, 0)  # a KILL for the launcher's whole group must leave someone to clean up
        tree.rename("cpulaunch-super")
        tree.adopt_orphans()

    def start(self, command: Command, on_exit: Callable[[Child], None] | None = None) -> Child:
        try:
            child = self.adopt(spawn(command, self.output), on_exit)
        except OSError as error:
            text = f"cannot start {command.label}: {error.strerror}; use fewer processes, or raise `ulimit`"
            raise UserError(text, 1) from None
        child.streams = [stream for stream in command.streams if isinstance(stream, Stream)]
        return child

    def adopt(self, pid: int, on_exit: Callable[[Child], None] | None) -> Child:
        self.children[pid] = Child(pid, on_exit)
        return self.children[pid]

    def kill(self, child: Child) -> None:
        """With all that it has started."""
        if child.code is None:
            tree.send([child.pid, *tree.descendants(child.pid)], signal.SIGKILL)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def call_every(self, seconds: float, callback: Callable[[], object]) -> None:
        self.call_later(seconds, callback)
        self.call_later(seconds, partial(self.call_every, seconds, callback))

    def post(self, callback: Callable[..., object], *arguments: object) -> None:
        """The one method that other threads may call."""
        self._posted.append(partial(callback, *arguments))
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def run_until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Returns whether the condition came to hold in time."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() >= deadline:
                return False
            next_at = min(deadline, self.output.poll(), *(timer[0] for timer in self._timers[:1]))
            wait = 0 if self._posted else min(max(next_at - time.monotonic(), 0), _LONGEST_WAIT_SECONDS)
            for key, _ in self._selector.select(wait):
                key.data()
            self._reap()
            while self._posted:
                self._posted.popleft()()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
        return True

    def flush(self) -> None:
        """Waits until our reader has taken all output."""
        deadline = math.inf
        while self.output.backlog and time.monotonic() < deadline:
            self.run_until(lambda: False, 0.005)
            if self.stopping:
                deadline = min(deadline, time.monotonic() + _FLUSH_SECONDS)

    def _hear_launcher(self) -> None:
        try:
            numbers = self._launcher.recv(256)
        except ConnectionError:
            numbers = b""
        if not numbers:
            self._selector.unregister(self._launcher)
            self.stopping = True
            self.signal_job(signal.SIGKILL)
            raise LauncherKilled
        for number in numbers:
            self.stopping |= number in signals.STOP
            if number in signals.STOP_OR_WARNING:
                self.signalled_at = time.monotonic()
            self.call_later(SIGNAL_ROUND_SECONDS, self.detector.ask)
            self.post(self.on_signal, number)

    def _reap(self) -> None:
        while ended := _next_ended_child():
            pid, code, was_shell = ended
            if child := self.children.pop(pid, None):
                child.code, child.was_shell = code, was_shell
                self.output.drain(child.streams)
                if child.on_exit:
                    child.on_exit(child)


def _next_ended_child() -> tuple[int, int, bool] | None:
    """Its pid, its exit code, and whether it was a shell, which can only be seen before it is reaped."""
    pid, was_shell = -1, False
    try:
        if hasattr(os, "waitid"):
            if not (peeked := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                return None
            pid, was_shell = peeked.si_pid, tree.is_shell(peeked.si_pid)
        pid, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, os.waitstatus_to_exitcode(status), was_shell) if pid else None


class SignalDetector:
    """Tells a signal to the launcher alone from one to the whole job, which the scripts have had already.

    The two look alike to the launcher. So an idle process with every signal blocked is placed as the scripts
    are: what is pending there was sent to them too. It is no Python, which `pkill -f cpulaunch` would hit.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._deduplicator = signals.Deduplicator()
        self._group: int | None = None
        self._child: Child | None = None
        self._input = -1  # a pipe that never has anything to read

    def start(self, group: int | None) -> None:
        if self._input < 0:
            self._group, self._input = group, os.pipe()[0]
            self._renew()

    def pending(self) -> frozenset[int]:
        """The signals that the whole job has had since the last `ask`."""
        return tree.signal_mask(self._child.pid, "ShdPnd") if self._child else frozenset()

    def ask(self) -> None:
        # A trial gets CONT at every turn, and a new detector each time would slow it.
        if self._child and (pending := self.pending() - {signal.SIGCONT}):
            for number in pending:
                self._deduplicator.record(number, self)
            self._supervisor.kill(self._child)  # nothing else clears what is pending
            self._renew()

    def has_seen(self, number: int) -> bool:
        self.ask()
        return not self._deduplicator.is_new(number, "launcher")

    def _renew(self) -> None:
        run = partial(execute, tree.DETECTOR_COMMAND, {"PATH": os.environ.get("PATH", os.defpath)})
        command = Command("the signal detector", run, (self._input, None, None), self._group, blocks_signals=True)
        self._child = None
        with contextlib.suppress(UserError):  # at worst, a script gets a signal twice
            self._child = self._supervisor.start(command, self._ended)

    def _ended(self, child: Child) -> None:
        if child is self._child:
            self._child = None
            if child.code == -signal.SIGKILL:
                self._renew()
