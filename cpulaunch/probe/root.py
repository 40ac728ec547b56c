"""Every read of /sys and /proc goes through a Root, so that any machine can be recorded and replayed."""

from __future__ import annotations

import os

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
