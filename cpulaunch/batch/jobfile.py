"""From a command line to a job script, a file and a submitted job."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cpulaunch.batch.script import MAX_BYTES, SIGNATURE, render
from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.launch.target import choose_python
from cpulaunch.model import Target
from cpulaunch.process.commands import CommandFailed
from cpulaunch.schedulers.base import Scheduler
from cpulaunch.schedulers.request import Request
from cpulaunch.settings import to_flags


def _launcher() -> list[str]:
    """By its full path, since most schedulers do not pass PATH on."""
    if os.path.basename(sys.argv[0]) == "cpulaunch":
        return [os.path.abspath(sys.argv[0]), "run"]
    return [sys.executable, "-m", "cpulaunch", "run"]


def _directory() -> str:
    """As the shell names it: the path behind a link to a home may not exist on compute nodes."""
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.exists(named) and os.path.samefile(named, ".") else os.getcwd()


def compose(
    scheduler: type[Scheduler],
    request: Request,
    settings: Mapping[str, Any],
    target: Target,
    setup: Sequence[str],
    log: str | None,
    no_python: bool,
) -> bytes:
    if log is not None and (os.path.isdir(log) or not os.path.isdir(os.path.dirname(log) or ".") or not log):
        raise UserError(f"--log: {shown(log, 200)} is not a file in an existing folder; check the path")
    if request.nodes > 1 and not settings.get("ddp") and not settings.get("instances"):
        say(f"without --ddp the script runs on one of the {request.nodes} nodes")
    python = choose_python(settings.get("python"), os.environ)
    folder = os.path.dirname(python)
    if setup and not settings.get("python"):  # by name, so that a `conda activate` among the lines wins
        names = (name for name in ("python", "python3") if os.path.exists(os.path.join(folder, name)))
        python = next(names, python)
    settings = {**settings, "python": python}
    return render(
        scheduler,
        request,
        launcher=_launcher(),
        flags=[*to_flags(settings), *(["--no-python"] if no_python else [])],
        target=["--", *target.words] if target.name.startswith("-") else target.words,
        directory=_directory(),
        python_folder=folder,
        setup=setup,
        log=log,
    )


def write(script: bytes, name: str) -> None:
    path = Path(name)
    try:
        if path.is_file():
            with path.open("rb") as file:
                before = file.read(MAX_BYTES)
            if before and SIGNATURE.encode() not in before:
                raise UserError(f"{shown(name, 200)} exists, and cpulaunch did not write it; choose another name")
        path.write_bytes(script)
    except OSError as error:
        raise UserError(f"cannot write {shown(name, 200)}: {error.strerror}; check the path") from None


def submit(scheduler: type[Scheduler], script: bytes) -> str:
    """Returns the job's id."""
    try:
        return scheduler.submit(script, os.environ)
    except CommandFailed as error:
        message = f"{scheduler.title} did not take the job: {error}; without --submit you see the script"
        raise UserError(message, 1) from None
