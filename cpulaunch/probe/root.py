"""Every read of /sys and /proc goes through a Root, so that any machine can be recorded and replayed."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from cpulaunch import cpulist

_MAX_BYTES = 16 << 20


class Root:
    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix.rstrip("/")

    def text(self, path: str, limit: int = _MAX_BYTES) -> str | None:
        try:
            descriptor = os.open(self.prefix + path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        except OSError:
            return None
        try:
            data = b""
            while len(data) < limit and (chunk := os.read(descriptor, min(limit, 1 << 16))):
                data += chunk
        except OSError:
            return None
        finally:
            os.close(descriptor)
        return data.decode(errors="replace").strip("\0 \t\r\n\ufeff")

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(self.prefix + path))
        except OSError:
            return []

    def numbered(self, path: str, stem: str) -> list[int]:
        """The N of each entry `stemN` in a folder."""
        endings = (name[len(stem) :] for name in self.names(path) if name.startswith(stem))
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def number(self, path: str) -> int | None:
        try:
            return int(self.text(path) or "")
        except ValueError:
            return None

    def ids(self, list_path: str, mask_path: str | None = None) -> frozenset[int] | None:
        """A list of CPUs or nodes, from the hexadecimal mask where a kernel has only that."""
        try:
            listed = self.text(list_path)
            if listed is not None:
                return cpulist.parse(listed)
            mask = self.text(mask_path) if mask_path else None
            return None if mask is None else cpulist.parse_mask(mask)
        except ValueError:
            return None

    def fields(self, path: str, limit: int = _MAX_BYTES) -> dict[str, str]:
        """The `name: value` lines of a file; the first of each name."""
        pairs = (line.partition(":") for line in reversed((self.text(path, limit) or "").splitlines()))
        return {name.strip(): value.strip() for name, _, value in pairs}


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
