"""Settings for watching a live job."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.settings.option import option, switch, text


@dataclass(frozen=True)
class Watching:
    watch: bool = option(False, switch, "Show what the job does with its cores.")
    report: str | None = option(None, text, "Write what was watched to a .json or .html file.", "FILE")
