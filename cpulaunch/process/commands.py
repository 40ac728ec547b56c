"""Finds and runs other programs. Imports little, since every launch loads it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

QUERY_SECONDS = 10
SUBMIT_SECONDS = 120


class CommandFailed(Exception):
    """The message is one line, in the command's own words where it had any."""


def run(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    stdin: bytes = b"",
    cwd: str | None = None,
    timeout: float = QUERY_SECONDS,
) -> str:
    import subprocess

    try:
        # In its own session it misses the signals that the job's process group gets.
        result = subprocess.run(
            argv,
            input=stdin,
            env=environ,
            cwd=cwd,
            timeout=timeout,
            capture_output=True,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise CommandFailed(f"{argv[0]} gave no answer in {timeout:g} s") from None
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and error.filename == argv[0]
        raise CommandFailed(f"{argv[0]} is not on PATH" if missing else f"{argv[0]}: {error}") from None
    if result.returncode:
        words = " ".join((result.stderr or result.stdout).decode(errors="replace").split())
        raise CommandFailed(words[:400] or f"{argv[0]} ended with status {result.returncode}")
    return os.fsdecode(result.stdout)


def ask(argv: Sequence[str], environ: Mapping[str, str]) -> str:
    """The output of a query, or nothing."""
    try:
        return run(argv, environ).strip()
    except CommandFailed:
        return ""


def which(name: str, environ: Mapping[str, str]) -> str | None:
    folders = [""] if os.path.dirname(name) else environ.get("PATH", os.defpath).split(os.pathsep)
    endings = ["", ".exe", ".bat", ".cmd"] if os.name == "nt" else [""]
    for folder in folders:
        for ending in endings:
            path = os.path.join(folder, name + ending)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return os.path.abspath(path)
    return None
