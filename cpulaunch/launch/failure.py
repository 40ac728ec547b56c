"""How a rank failed, in words."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple

from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from cpulaunch.process.output import Stream

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Connection was likely closed")


def oom_kills() -> int:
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
