"""Reads the counter files that the hook keeps inside a watched job."""

from __future__ import annotations

import os
from array import array
from pathlib import Path

from cpulaunch._hook.telemetry import counters as layout
from cpulaunch.watch import procfs
from cpulaunch.watch.frames import LoopView, Tally


class Reading:
    """One process's counters at one moment."""

    def __init__(self, raw: bytes) -> None:
        self._numbers = array("d", raw[: layout.NUMBER_BYTES])
        self._text = raw[layout.NUMBER_BYTES :].rstrip(b"\0").decode(errors="replace")

    def __getitem__(self, name: str) -> float:
        return self._numbers[layout.SLOT[name]]

    def since(self, earlier: Reading | None) -> Tally:
        return Tally(**{name: self[name] - (earlier[name] if earlier else 0) for name in layout.SUMS})

    def loop(self) -> LoopView:
        steps = int(self["steps"])
        kept = range(max(0, steps - layout.RING_STEPS + 1), steps)  # the oldest may be half overwritten
        places = (layout.RING_START + 2 * (step % layout.RING_STEPS) for step in kept)
        return LoopView(
            steps=steps,
            recent=tuple((self._numbers[place], self._numbers[place + 1]) for place in places),
            threads=int(self["threads"]),
            script_threads=int(self["script_threads"]),
            script_site=f"{self._text}:{int(self['script_line'])}" if self._text else "",
            distributed=bool(self["distributed"]),
            workers=int(self["workers"]),
            prefetch=int(self["prefetch"]),
            iterable=bool(self["iterable"]),
            persistent=bool(self["persistent"]),
            shard_seconds=tuple(self._numbers[layout.SHARDS_START :][: int(self["shards"])]),
        )


class CounterFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._previous: dict[str, Reading] = {}

    def collect(self) -> tuple[dict[int, Tally], dict[int, Reading]]:
        """What each rank counted since the last call, and each live process's reading by its id.

        The files of ended processes are read a last time and removed, as every epoch has new workers.
        """
        gains: dict[int, Tally] = {}
        live: dict[str, Reading] = {}
        for name in self._names():
            ended = procfs.start_time(int(name.partition("-")[0])) is None
            reading = self._read(name)
            if reading:
                rank = max(0, int(reading["rank"]))
                gains[rank] = gains.get(rank, Tally()) + reading.since(self._previous.get(name))
            if ended:
                (self._folder / name).unlink(missing_ok=True)
            elif reading:
                live[name] = reading
        self._previous = live
        return gains, {int(reading["pid"]): reading for reading in live.values()}

    def _names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self._folder) if name.partition("-")[0].isdecimal())
        except OSError:
            return []

    def _read(self, name: str) -> Reading | None:
        try:
            raw = (self._folder / name).read_bytes()
        except OSError:
            return None
        if len(raw) != layout.FILE_BYTES:
            return None
        reading = Reading(raw)
        return reading if reading["version"] == layout.VERSION else None
