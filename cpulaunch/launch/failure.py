"""Picks the failure that ended a job, and words it."""

from __future__ import annotations

import signal
import time
from typing import NamedTuple

from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from cpulaunch.process.output import Stream

# A rank that fails closes its connections first and exits last, so its peers can die before it does.
_CAUSE_SECONDS = 5.0
AFTER_LOST_PEER = " after losing a peer"
_LOST_PEER = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Connection was likely closed",
)


class Death(NamedTuple):
    label: str
    status: int
    streams: list[Stream]
    expected: bool  # of a stop signal that we passed on

    @property
    def last_lines(self) -> list[str]:
        out, err = self.streams
        return err.last_lines() or out.last_lines()

    @property
    def lost_a_peer(self) -> bool:
        ours = self.status in (1, 128 + signal.SIGABRT)
        return ours and any(mark in line for line in self.last_lines for mark in _LOST_PEER)


def _oom_kills() -> int:
    return Cgroups(Root()).oom_kills() or 0


class FirstFailure:
    def __init__(self) -> None:
        self._deaths: list[Death] = []
        self._first: Death | None = None
        self._oom_kills_before = _oom_kills()
        self.decide_at: float | None = None
        self.status = 0
        self.summary = ""

    def add(self, death: Death) -> None:
        if self._first is None:
            self._deaths.append(death)
            self.decide_at = self.decide_at or time.monotonic() + _CAUSE_SECONDS

    def decide(self, now: float, all_ended: bool) -> bool:
        """True once: when the failure is known."""
        if self.decide_at is None:
            return False
        causes = [death for death in self._deaths if not death.lost_a_peer]
        if not causes and not all_ended and now < self.decide_at:
            return False
        self._first = first = (causes or self._deaths)[0]
        self.decide_at, self.status = None, first.status
        self.summary = f"{first.label} {self._how(first)}{AFTER_LOST_PEER if first.lost_a_peer else ''}"
        return True

    def report(self) -> str:
        if self._first is None or self._first.expected:
            return ""
        lines = self._first.last_lines
        return "\n  | ".join([self.summary + ("; its last lines:" if lines else ""), *lines])

    def _how(self, death: Death) -> str:
        number = death.status - 128
        by_signal = number in set(signal.Signals)
        how = f"was killed by {signal.Signals(number).name}" if by_signal else f"exited with status {death.status}"
        if not death.expected and _oom_kills() > self._oom_kills_before:
            victim = "" if number == signal.SIGKILL else " after another process was killed"
            how += f"{victim}: out of memory (OOM kill); ask for more memory, or use a smaller batch or fewer workers"
        return how
