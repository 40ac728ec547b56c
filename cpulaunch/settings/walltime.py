"""Settings for outliving a batch job's walltime."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.settings.option import number, option


@dataclass(frozen=True)
class Walltime:
    requeue: int | None = option(None, number(0, 10_000), "Requeue at the walltime, up to N times.", "N")
