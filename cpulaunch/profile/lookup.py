"""Finds the profile entry for a launch. Without a file this costs two `stat` calls."""

from __future__ import annotations

import os

from cpulaunch.console import say
from cpulaunch.model import Grant, Machine, Target

FILE_NAME = "cpulaunch.toml"


def profile_path(target: Target, choice: str | None) -> str | None:
    """The chosen file; else the one in the working directory; else the one beside the script."""
    if choice is not None:
        if choice.strip().lower() == "none":
            return None
        path = os.path.expanduser(choice)
        return os.path.join(path, FILE_NAME) if os.path.isdir(path) else path
    beside = os.path.join(os.path.dirname(target.name), FILE_NAME)
    return next((path for path in (FILE_NAME, beside) if os.path.isfile(path)), None)


def find_profile(
    target: Target, machine: Machine, grant: Grant, choice: str | None
) -> tuple[dict[str, object], str] | None:
    """Setting values by field name, and a label for the launcher's line."""
    path = profile_path(target, choice)
    if path is None:
        return None
    from cpulaunch.profile.keys import machine_kind
    from cpulaunch.profile.select import select_entry

    entry = select_entry(path, target, machine_kind(machine, grant), named=choice is not None)
    if entry is None:
        return None
    label = f"{path}:{entry.line}"
    # On a larger node, a job of the same size may have been given other sockets.
    granted = {core.socket for core in machine.cores_within(grant.cpus)}
    if not granted.issuperset(entry.settings.get("sockets", ())):
        say(f"not using {label}: this job does not have the sockets that it names")
        return None
    return dict(entry.settings), label
