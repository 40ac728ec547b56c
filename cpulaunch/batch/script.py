"""From a command line to a job script, a file and a submitted job."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.launch.target import choose_python, command_for, own_command
from cpulaunch.model import Target
from cpulaunch.process.commands import CommandFailed, which
from cpulaunch.schedulers.base import ARRAY_TASK, Scheduler
from cpulaunch.schedulers.request import Request
from cpulaunch.settings import to_flags

SIGNATURE = "# Written by cpulaunch batch"
MAX_BYTES = 1 << 20  # Slurm refuses 4 MB, and the kernel a command of 2 MB
_WIDTH = 100


def quoted(word: str) -> str:
    """This word in one line of bash. Schedulers look for directives on every line, also in quotes."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return "$'" + "".join(plain) + "'"


def default_name(target: Target) -> str:
    """One that every scheduler takes."""
    stem = target.name if target.kind == "module" else os.path.splitext(os.path.basename(target.name))[0]
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", stem)[:15]
    return name if name[:1].isalpha() else f"job{name}"[:15]


def _folded(*groups: Sequence[str]) -> str:
    lines: list[str] = []
    for group in filter(None, groups):
        lines.append(quoted(group[0]))
        for word in map(quoted, group[1:]):
            if len(lines[-1]) + len(word) < _WIDTH:
                lines[-1] += " " + word
            else:
                lines.append(word)
    return " \\\n    ".join(lines)


def _own_directive(scheduler: type[Scheduler], text: str) -> str:
    directive = text.strip().removeprefix(scheduler.prefix).strip()
    if not directive.startswith("-"):
        raise UserError(f"--directive: {shown(text)} is not an option; write it as for {scheduler.submit_command[0]}")
    return directive


def render(
    scheduler: type[Scheduler],
    request: Request,
    *,
    launcher: Sequence[str],
    flags: Sequence[str],
    target: Sequence[str],
    directory: str,
    python_folder: str,
    setup: Sequence[str] = (),
    log: str | None = None,
    apptainer: str | None = None,
) -> bytes:
    if request.array and not scheduler.array_variable:
        raise UserError(f"--array: {scheduler.title} has no job arrays; ask for --nodes {request.array} instead")
    directives = [
        *scheduler.directives(request),
        *(_own_directive(scheduler, text) for text in request.directives),
    ]
    lines = [
        "#!/bin/bash -l" if setup else "#!/bin/bash",  # `module` is a function of the login profile
        *(f"{scheduler.prefix} {directive}" for directive in directives if directive),
        "",
        f"{SIGNATURE} for {scheduler.title}.",
        *(scheduler.requeue_lines if request.requeue else ()),
        *([f'export {ARRAY_TASK}="${scheduler.array_variable}/{request.array}"'] if request.array else []),
        f"cd {quoted(directory)} || exit",
        f'export PATH={quoted(python_folder)}:"$PATH"',
        # Last, so that a `module load` wins.
        *([f'PATH="$PATH":{quoted(os.path.dirname(apptainer))}'] if apptainer else []),
        # Not a directive: each scheduler has its own patterns and quoting for that path.
        *([f"exec >>{quoted(log)} 2>&1"] if log else []),
    ]
    if setup:
        lines += ["", *(line.replace("\r\n", "\n").rstrip("\r") for line in setup)]
    lines += [
        "",
        "# exec lets the scheduler's signals reach cpulaunch.",
        "exec " + _folded(launcher, flags, target),
    ]
    script = os.fsencode("\n".join(lines) + "\n")
    if len(script) > MAX_BYTES:
        raise UserError("the job script would be over 1 MB; pass long lists to the script in a file")
    return script


def _directory() -> str:
    """As the shell names it: the path behind a link to a home may not exist on compute nodes."""
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.exists(named) and os.path.samefile(named, ".") else os.getcwd()


def compose(
    scheduler: type[Scheduler],
    request: Request,
    settings: Mapping[str, Any],
    target: Target | None,
    *,
    setup: Sequence[str] = (),
    log: str | None = None,
    no_python: bool = False,
    image: str | None = None,
    command: Sequence[str] = ("run",),
) -> bytes:
    """`command` is cpulaunch's, with its own options."""
    if log is not None and (os.path.isdir(log) or not os.path.isdir(os.path.dirname(log) or ".") or not log):
        raise UserError(f"--log: {shown(log, 200)} is not a file in an existing folder; check the path")
    if request.array and command[0] == "run":
        say(f"every task runs the same command, with its own ${ARRAY_TASK}; `batch --array N sweep` shares out runs")
    if request.nodes > 1 and command[0] == "run" and not settings.get("ddp") and not settings.get("instances"):
        say(f"without --ddp the script runs on one of the {request.nodes} nodes")
    settings = dict(settings)
    if request.cpus_per_node is None and scheduler.exclusive_is_one_slot:
        settings.setdefault("whole_node", True)
    words = ["--"] * target.name.startswith("-") + list(target.words) if target else []
    if image is not None:
        if target is None:
            raise UserError("--apptainer needs a script to run in the image; name one")
        words, no_python = [*_container_command(image), *command_for(target, settings.pop("python", "python3"))], False
    python = choose_python(settings.get("python"), os.environ)
    folder = os.path.dirname(python)
    if setup and not settings.get("python"):  # by name, so that a `conda activate` among the lines wins
        names = (name for name in ("python", "python3") if os.path.exists(os.path.join(folder, name)))
        python = next(names, python)
    return render(
        scheduler,
        request,
        launcher=[*own_command(), *command],
        flags=[*to_flags({**settings, "python": python}), *(["--no-python"] if no_python else [])],
        target=words,
        directory=_directory(),
        python_folder=folder,
        setup=setup,
        log=log,
        apptainer=which(words[0], os.environ) if image else None,
    )


def _container_command(image: str) -> list[str]:
    """cpulaunch stays outside, where the scheduler's commands are."""
    if image.startswith("-") or not (os.path.exists(image) or "://" in image):
        raise UserError(f"--apptainer: {shown(image, 200)} is not an image; name a .sif file, a sandbox or a URI")
    older_name_only = which("singularity", os.environ) and not which("apptainer", os.environ)
    return ["singularity" if older_name_only else "apptainer", "exec", image]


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


def submit_job(scheduler: type[Scheduler], script: bytes) -> str:
    """Returns the job's id."""
    try:
        return scheduler.submit(script, os.environ)
    except CommandFailed as error:
        message = f"{scheduler.title} did not take the job: {error}; without --submit you see the script"
        raise UserError(message, 1) from None
