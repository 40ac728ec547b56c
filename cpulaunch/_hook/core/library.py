"""Where the native libraries are, which are built from cpulaunch/native as cpulaunch is installed."""

from __future__ import annotations

import os

FOLDER = os.path.join(os.path.abspath(__file__).rsplit(os.sep, 3)[0], "native")
HOW_TO_BUILD = "with gcc 8 or newer on PATH, run `python -m cpulaunch.build_kernels` in cpulaunch's environment"


def kernels_file(width: str) -> str:
    return f"kernels-{width}.so"


def sources() -> dict[str, str]:
    found = {}
    for name in sorted(os.listdir(FOLDER)):
        if name.endswith((".c", ".h")):
            with open(os.path.join(FOLDER, name), encoding="utf-8") as file:
                found[name] = file.read()
    return found


def digest(texts: dict[str, str]) -> int:
    """A library holds this number of its sources, so that one left from before a `git pull` is not called."""
    import zlib

    return zlib.crc32("".join(texts.values()).encode())
