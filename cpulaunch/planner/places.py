"""The CPU lists inside OpenMP's variables: reading them, and cutting them to a rank's share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cpulaunch import cpulist

Place = tuple[int, ...]
PROCLIST = re.compile(r"proclist\s*=\s*\[([^\]]*)\]", re.IGNORECASE)
_INTERVAL = r"(?::(\d{1,5})(?::(-?\d{1,5}))?)?"


def _items(text: str) -> list[str]:
    """Splits at the commas that are outside braces."""
    text = "".join(text.split())
    items = re.findall(r"\{[^{}]*\}[^,{}]*|[^,{}]+", text)
    if ",".join(items) != text:
        raise ValueError(text)
    return items


def _steps(length: str | None, stride: str | None) -> list[int]:
    return [index * int(stride or 1) for index in range(int(length or 1))]


def _omp_places(text: str) -> list[Place]:
    places: list[Place] = []
    for item in _items(text):
        place = re.fullmatch(r"(?:\{([^{}]+)\}|(\d+))" + _INTERVAL, item)
        spans = (
            [re.fullmatch(r"(\d{1,5})" + _INTERVAL, part) for part in (place[1] or place[2]).split(",")]
            if place
            else []
        )
        if not place or not all(spans):
            raise ValueError(item)
        cpus = [int(span[1]) + step for span in spans if span for step in _steps(span[2], span[3])]
        if (len(places) + int(place[3] or 1)) * len(cpus) > 16 * cpulist.MAX_ID:
            raise ValueError(item)
        places += [tuple(cpu + shift for cpu in cpus) for shift in _steps(place[3], place[4])]
    return places


def read_places(name: str, value: str) -> list[Place] | None:
    """None where the value names no CPUs, like `cores`. Raises ValueError for a malformed list."""
    if name == "GOMP_CPU_AFFINITY":
        return [(cpu,) for cpu in cpulist.parse_ordered(value)]
    if name == "OMP_PLACES":
        return None if value[:1].isalpha() else _omp_places(value)
    found = PROCLIST.search(value) if name == "KMP_AFFINITY" else None
    if not found:
        return None
    places: list[Place] = []
    for item in _items(found[1]):
        cpus = cpulist.parse_ordered(item.strip("{}"))
        places += [cpus] if item.startswith("{") else [(cpu,) for cpu in cpus]
    return places


def cut(places: Sequence[Place], allowed: Sequence[int]) -> list[Place]:
    inside = set(allowed)
    return [kept for place in places if (kept := tuple(cpu for cpu in place if cpu in inside))]


def write_places(name: str, places: Sequence[Place], value: str = "") -> str:
    """The variable with these places. For KMP_AFFINITY, the other parts of `value` stay."""
    if name == "GOMP_CPU_AFFINITY":
        return cpulist.render_ordered(place[0] for place in places)
    bare = name == "KMP_AFFINITY"
    text = ",".join(
        str(place[0]) if bare and len(place) == 1 else "{" + ",".join(map(str, place)) + "}" for place in places
    )
    if not bare:
        return text
    if all(len(place) == 1 for place in places):
        text = cpulist.render_ordered(place[0] for place in places)
    return PROCLIST.sub(f"proclist=[{text}]", value or "granularity=fine,proclist=[],explicit")
