"""Keeps a rank from getting a signal twice when the scheduler has sent it to every process of the job.

The supervisor has a session of its own, like each rank. So if a scheduler's signal reached it, that signal
reached the ranks too, and the launcher's order to forward it is only an echo.
"""

from __future__ import annotations

from collections.abc import Iterable

_HOLD_SECONDS = 0.2  # the scheduler may come to the supervisor after the launcher
_MEMORY_SECONDS = 3.0  # an order from another node takes its time


class Echoes:
    def __init__(self, in_batch_job: bool) -> None:
        """Elsewhere a signal to both is more likely `pkill -f cpulaunch`, which the ranks do not get."""
        self._in_batch_job = in_batch_job
        self._direct: dict[int, float] = {}
        self._held: list[tuple[float, int]] = []

    @property
    def next_at(self) -> float | None:
        return self._held[0][0] if self._held else None

    def received(self, numbers: Iterable[int], now: float) -> None:
        self._direct.update(dict.fromkeys(numbers if self._in_batch_job else (), now))

    def ordered(self, number: int, now: float) -> None:
        self._held.append((now + _HOLD_SECONDS * self._in_batch_job, number))

    def due(self, now: float) -> list[int]:
        """The signals to send now."""
        numbers = [number for moment, number in self._held if moment <= now]
        del self._held[: len(numbers)]
        return [number for number in numbers if now - self._direct.pop(number, float("-inf")) > _MEMORY_SECONDS]
