"""Settings for watching a live job."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.errors import shown
from cpulaunch.settings.option import duration, option, switch, text

REPORT_ENDINGS = (".json", ".html", ".htm")


def report_path(value: str) -> str:
    # This also keeps `--report train.py` from overwriting the script.
    if not text(value).lower().endswith(REPORT_ENDINGS):
        raise ValueError(f"{shown(value)} names no kind of report; use a name that ends in .json or .html")
    return value


def period(value: str) -> float:
    seconds = duration(value)
    if seconds < 0.05:
        raise ValueError(f"{shown(value)} is too short; use 50ms or more")
    return seconds


@dataclass(frozen=True)
class Watching:
    watch: bool = option(False, switch, "Show what the job does with its cores, and end with a verdict.")
    report: str | None = option(None, report_path, "Write what was watched to a .json or .html file.", "FILE")
    watch_interval: float = option(1.0, period, "Time between looks at the job. Default: 1s.", "TIME")
    watch_log_every: float = option(60.0, period, "Time between lines without a terminal. Default: 1m.", "TIME")
    force_threads: bool = option(False, switch, "Ignore torch.set_num_threads in the script.")
