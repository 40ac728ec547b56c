"""The kernel's notations for a set of CPUs or nodes: `0-3,8` and hexadecimal masks."""

from __future__ import annotations

import re
from collections.abc import Iterable

from cpulaunch.errors import shown

# Linux can be built for 8,192 CPUs at most.
MAX_ID = 65535
_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?", re.ASCII)


def parse_ordered(text: str) -> tuple[int, ...]:
    """The ids in the order written, each once. Takes commas or spaces, and a stride: `0-15:2`."""
    found: dict[int, None] = {}
    written = 0
    for part in re.sub(r" ?([-:]) ?", r"\1", " ".join(text.split())).replace(",", " ").split():
        span = _SPAN.fullmatch(part)
        if not span:
            raise ValueError(f"{shown(part)} is not a number or a range; write a list like 0-3,8")
        first, last, stride = int(span[1]), int(span[2] or span[1]), int(span[3] or 1)
        if last < first or stride == 0:
            raise ValueError(f"the range {part} is empty; write it from low to high, like 0-3")
        written += (last - first) // stride + 1
        if last > MAX_ID or written > 2 * MAX_ID:
            raise ValueError(f"{part} goes past the limit of {MAX_ID}; see the ids in `cpulaunch topo`")
        found.update(dict.fromkeys(range(first, last + 1, stride)))
    return tuple(found)


def parse(text: str) -> frozenset[int]:
    return frozenset(parse_ordered(text))


def parse_mask(text: str) -> frozenset[int]:
    bits = bin(int(text.strip().replace(",", "") or "0", 16))[:1:-1]
    return frozenset(bit.start() for bit in re.finditer("1", bits))


def render(ids: Iterable[int]) -> str:
    return render_ordered(sorted(set(ids)))


def readable(ids: Iterable[int]) -> str:
    """For people: machines that number CPUs in turn across sockets get `0-78:2`, not forty numbers."""
    ordered = sorted(set(ids))
    step = ordered[1] - ordered[0] if len(ordered) > 3 else 1
    regular = step > 1 and ordered == list(range(ordered[0], ordered[-1] + 1, step))
    return f"{ordered[0]}-{ordered[-1]}:{step}" if regular else render(ordered)


def render_ordered(ids: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for number in ids:
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
