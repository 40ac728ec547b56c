"""Settings for outliving a batch job's walltime."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cpulaunch.errors import shown
from cpulaunch.formatting import clock
from cpulaunch.settings.option import choice, number, option, text

YEAR = 366 * 86400
WARNING_SIGNALS = ("usr1", "usr2", "term", "int", "hup")
_CLOCK = r"(?:(\d+)[-:])?(\d+):([0-5]?\d):([0-5]?\d)"
_DAYS_AND_HOURS = r"(\d+)-(\d+)(?::([0-5]?\d))?()"
_UNITS = "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in ("d", "h", "m(?:in)?", "s"))


def walltime(value: str) -> int:
    """Seconds, from `24:00:00`, `1-12:00:00`, `1-12` or `1h30m`."""
    written = value.strip().lower()[:40]
    if re.fullmatch(r"\d+(:\d+)?", written, re.ASCII):
        raise ValueError(
            f"{shown(value)} means another time on each scheduler; use HH:MM:SS, or a unit as in 90m or 24h"
        )
    for pattern in (_CLOCK, _DAYS_AND_HOURS, _UNITS):
        found = re.fullmatch(pattern, written, re.ASCII)
        if found:
            seconds = round(sum(float(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1))))
            if 1 <= seconds <= YEAR:
                return seconds
    raise ValueError(f"{shown(value)} is not a time from a second to a year; use one like 24:00:00, 2-00:00:00 or 36h")


def _margin(value: str) -> int:
    return walltime(value.strip() + "s" if value.strip().isdigit() else value)


def _signal_name(value: str) -> str:
    return str(choice(*WARNING_SIGNALS)(value.strip().lower().removeprefix("sig"))).upper()


@dataclass(frozen=True)
class Walltime:
    requeue: int | None = option(None, number(0, 10_000), "Requeue at the walltime, up to N times.", "N")
    margin: int | None = option(
        None,
        _margin,
        "Warn this long before the walltime. Default: 5m, or a fifth of a short job.",
        "TIME",
        render=clock,
    )
    warn_signal: str = option("USR1", _signal_name, "The warning: USR1, USR2, TERM, INT or HUP.", "SIGNAL")
    walltime: int | None = option(
        None, walltime, "The time limit from now, where the scheduler does not tell it.", "TIME", render=clock
    )
    job_script: str | None = option(None, text, "The script to submit again on Torque and OpenPBS.", "FILE")
