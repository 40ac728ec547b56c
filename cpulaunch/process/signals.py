"""The sets of signals that all of cpulaunch acts on, and the rule that each counts once."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator


def named(*names: str) -> frozenset[int]:
    """The numbers of signals such as "SIGTERM", without those that this system lacks."""
    return frozenset(int(signal.Signals[name]) for name in names if name in signal.Signals.__members__)


# These ask a job to end.
STOP = named("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
# These tell a job to save, or to end. A job that has had one is not restarted.
STOP_OR_WARNING = STOP | named("SIGUSR1", "SIGUSR2")
# All that a parent can pass on. TTIN and TTOU must stop the parent too, so that its shell notices.
RELAYED = frozenset(map(int, signal.valid_signals())) - named(
    *("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGTTIN", "SIGTTOU"),
    *("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"),
)

_SAME_SIGNAL_SECONDS = 3.0  # a signal that is passed on by another node takes its time


def not_ignored(numbers: frozenset[int]) -> frozenset[int]:
    """nohup and `&` ignore signals on purpose."""
    return frozenset(number for number in numbers if signal.getsignal(number) != signal.SIG_IGN)


def survive(numbers: Iterable[int]) -> None:
    """Unlike ignoring them, this is not handed on to the programs that we start."""
    for number in numbers:
        signal.signal(number, lambda *_: None)


@contextlib.contextmanager
def handled(numbers: frozenset[int], handler: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda got, _: handler(got)) for number in not_ignored(numbers)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def stops_deferred() -> Iterator[None]:
    """Ctrl-C and its kin act once the block has ended. A mask would be handed on to the programs that it starts."""
    received: list[int] = []
    try:
        with handled(STOP, received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


class Deduplicator:
    """A scheduler signals every process of a job, so one signal can come by several routes."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[float, set[object]]] = {}

    def record(self, number: int, route: object) -> None:
        """This signal has been delivered just now."""
        self._recent[number] = (time.monotonic(), {route})

    def is_new(self, number: int, route: object) -> bool:
        """Not if it has just come by another route. A second one by the same route is new."""
        since, routes = self._recent.get(number, (-math.inf, set()))
        if route not in routes and time.monotonic() - since < _SAME_SIGNAL_SECONDS:
            routes.add(route)
            return False
        self.record(number, route)
        return True


def take_default_action(number: int) -> None:
    """Stop or die as this signal would make the process do, although it is blocked."""
    os.kill(os.getpid(), number)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def shell_status(code: int) -> int:
    """From an exit code that is negative for a death by signal."""
    return 128 - code if code < 0 else code
