"""Small private files in the home folder, for launchers that have no other way to tell a node something."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from cpulaunch.files import write_atomically

POLL_SECONDS = 0.05
STALE_SECONDS = 24 * 3600


def folder(environ: Mapping[str, str]) -> str:
    """Not under XDG_CACHE_HOME, which clusters often put on each node's own disk."""
    path = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".cache", "cpulaunch", "rendezvous")
    os.makedirs(path, 0o700, exist_ok=True)
    return path


def write(path: str, text: str) -> None:
    write_atomically(path, text, 0o600)


def read(path: str, patience: float) -> str | None:
    deadline, pause = time.monotonic() + patience, POLL_SECONDS
    while True:
        # Opening the folder makes NFS ask the server again, and forget that the file was missing.
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(path)), open(path) as file:
            return file.read()
        if time.monotonic() > deadline:
            return None
        time.sleep(pause)
        pause = min(pause * 1.2, 1.0)


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def remove_stale(path: str) -> None:
    """Files of jobs that were killed before they were read."""
    for entry in os.scandir(path):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > STALE_SECONDS:
                os.unlink(entry.path)
