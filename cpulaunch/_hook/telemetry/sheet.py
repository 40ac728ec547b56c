"""This process's counter file, mapped into memory: a count costs a store and no system call."""

from __future__ import annotations

import mmap
import os
import time

from . import layout


class Sheet:
    def __init__(self, folder: str) -> None:
        self._bytes = memoryview(_map(folder))
        self.numbers = self._bytes[: layout.NUMBER_BYTES].cast("d")
        self.set("pid", os.getpid())
        rank = layout.local_rank(os.environ)
        self.set("rank", -1 if rank is None else rank)
        self.set("worker_id", -1)
        self.set("version", layout.VERSION)

    def set(self, name: str, value: float) -> None:
        self.numbers[layout.SLOT[name]] = value

    def add(self, name: str, amount: float = 1) -> None:
        self.numbers[layout.SLOT[name]] += amount

    def set_text(self, text: str) -> None:
        encoded = os.fsencode(text)[-layout.TEXT_BYTES :]
        self._bytes[layout.NUMBER_BYTES :] = encoded.ljust(layout.TEXT_BYTES, b"\0")


def _map(folder: str) -> mmap.mmap | bytearray:
    """Without the folder (another node, a watcher that is gone) the counts go nowhere."""
    try:
        with open(os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns()}"), "x+b") as file:
            # Written out, not truncated to size: on a full disk a sparse page would raise SIGBUS later.
            file.write(bytes(layout.FILE_BYTES))
            file.flush()
            return mmap.mmap(file.fileno(), layout.FILE_BYTES)
    except (OSError, ValueError):
        return bytearray(layout.FILE_BYTES)
