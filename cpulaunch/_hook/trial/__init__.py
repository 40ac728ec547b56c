"""Turns a run of the user's script into a trial: timed, cut short, and unable to change their files.

The config holds `folder` (the trial's own), `unprotected` (folders), `runner` (a pid), and the keys that
`timing` reads.
"""

from __future__ import annotations

import os
from typing import Any

from ..safety import is_main, say
from .ending import end_with_runner
from .files import divert_files
from .libraries import divert_libraries, keep_temporary_files_in
from .overlay import Overlay
from .timing import start_timing

UNSAFE = 70


def protect_files(config: dict[str, Any]) -> Overlay:
    folder = config["folder"]
    view = Overlay(f"{folder}/mirror", [f"{folder}/out", f"{folder}/tmp", "/sys", *config["unprotected"]])
    divert_files(view)
    divert_libraries(view)
    keep_temporary_files_in(f"{folder}/tmp")
    return view


def install(config: dict[str, Any]) -> None:
    try:
        protect_files(config)
    except Exception as error:
        # Other features may fail and let the script run. Without this one it would write for real.
        say(f"cannot protect files in this Python, so the trial stops ({error!r})")
        os._exit(UNSAFE)
    if is_main():
        end_with_runner(config["runner"], f"{config['folder']}/out")
    if config["measure"] in ("auto", "steps", "batches"):
        start_timing(config)
