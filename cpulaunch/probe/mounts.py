"""The mount table."""

from __future__ import annotations

import re
from typing import NamedTuple

from cpulaunch.probe.root import Root


class Mount(NamedTuple):
    point: str
    kind: str
    options: frozenset[str]
    subtree: str  # the part of the file system that is mounted; containers get only their own cgroup


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) if "\\" in field else field


def read_mounts(root: Root) -> list[Mount]:
    mounts = []
    for line in (root.text("/proc/self/mountinfo") or "").splitlines():
        before, _, after = (part.split() for part in line.partition(" - "))
        if len(before) >= 6 and len(after) >= 2:
            options = frozenset(f"{before[5]},{after[-1]}".split(","))
            mounts.append(Mount(_unescape(before[4]), after[0], options, _unescape(before[3])))
    if not mounts:
        rows = (line.split() for line in (root.text("/proc/mounts") or "").splitlines())
        mounts = [Mount(_unescape(row[1]), row[2], frozenset(row[3].split(",")), "/") for row in rows if row[3:]]
    return mounts


def is_under(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def mount_of(path: str, mounts: list[Mount]) -> Mount | None:
    """The mount that holds a resolved path. Of two on one point, the later hides the earlier."""
    holding = (mount for mount in reversed(mounts) if is_under(path, mount.point))
    return max(holding, key=lambda mount: len(mount.point), default=None)
