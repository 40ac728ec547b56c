"""Finds programs on PATH, without the cost of importing shutil on every launch."""

from __future__ import annotations

import os
from collections.abc import Mapping


def which(name: str, environ: Mapping[str, str]) -> str | None:
    folders = [""] if os.path.dirname(name) else environ.get("PATH", os.defpath).split(os.pathsep)
    endings = ["", ".exe", ".bat", ".cmd"] if os.name == "nt" else [""]
    for folder in folders:
        for ending in endings:
            path = os.path.join(folder, name + ending)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return os.path.abspath(path)
    return None
