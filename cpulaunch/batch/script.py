"""Renders a job script."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from cpulaunch.errors import UserError, shown
from cpulaunch.model import Target
from cpulaunch.schedulers.base import Scheduler
from cpulaunch.schedulers.request import Request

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
) -> bytes:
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
        f"cd {quoted(directory)} || exit",
        f'export PATH={quoted(python_folder)}:"$PATH"',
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
