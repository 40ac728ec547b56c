"""The launcher's own words. They go to stderr, since stdout is the script's."""

from __future__ import annotations

import contextlib
import os


def line(text: str) -> bytes:
    return f"cpulaunch: {text}\n".encode(errors="backslashreplace")


def say(text: str) -> None:
    # One write, so that the lines of many launchers never tear. A closed stderr must not end a job.
    with contextlib.suppress(OSError):
        os.write(2, line(text))


def fill_closed_streams() -> None:
    """Or the next file or socket would take a closed stream's place. They are closed again at an exec."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
