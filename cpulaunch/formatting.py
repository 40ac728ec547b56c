"""Numbers as they are printed."""

from __future__ import annotations


def percent(share: float) -> str:
    return f"{min(1.0, max(0.0, share)):.0%}"


def time_span(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 0.0001 else f"{seconds * 1000:.2f} ms"
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def clock(seconds: float) -> str:
    """HH:MM:SS, which every scheduler also reads."""
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def size(count: float) -> str:
    mebibytes = count / 2**20
    if mebibytes >= 1000:
        return f"{mebibytes / 1024:.1f} GiB"
    return f"{round(mebibytes, 1 if mebibytes < 10 else 0):g} MiB"


def ordinal(number: int) -> str:
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{ending}"


def printable(text: str) -> str:
    """A command line or a thread's name must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
