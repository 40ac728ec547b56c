"""Marks the variables that we set, so that a later launch does not take them for the user's."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping

from cpulaunch.console import say

MARK = "CPULAUNCH_EXPORTS"


def _digest(value: str | None) -> int | None:
    return None if value is None else zlib.crc32(os.fsencode(value))


def mark(before: Mapping[str, str], changes: Mapping[str, str | None]) -> str:
    """For each changed name: a digest of our value, and the value that it replaced."""
    record = {name: [_digest(value), before.get(name)] for name, value in changes.items() if value != before.get(name)}
    return json.dumps(record, separators=(",", ":"))


def without_exports(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment as it was before us. What the user has changed since then stays."""
    restored = dict(environ)
    try:
        for name, (digest, before) in json.loads(restored.pop(MARK, "") or "{}").items():
            if b"\0" in os.fsencode(name + (before or "")) or "=" in name:
                raise ValueError(name)
            if _digest(restored.get(name)) == digest:
                restored.pop(name, None)
                restored.update({} if before is None else {name: before})
    except (ValueError, TypeError, AttributeError, RecursionError):
        say(f"{MARK} is damaged, so what an earlier cpulaunch set counts as your own; unset it")
    return restored
