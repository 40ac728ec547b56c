"""A setting is declared once, and is then a flag, a variable and a profile key."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from cpulaunch import cpulist
from cpulaunch.errors import UserError, shown

Parser = Callable[[str], Any]  # raises ValueError("cause; fix")
SWITCH_WORDS = {
    **dict.fromkeys(("on", "true", "yes", "1"), True),
    **dict.fromkeys(("off", "false", "no", "0"), False),
}


class Option(NamedTuple):
    name: str
    default: Any
    parse: Parser
    help: str
    metavar: str
    bare: str | None  # the value of the flag when none follows it
    repeats: bool  # the values of several flags add up to a tuple
    render: Callable[[Any], str] | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "CPULAUNCH_" + self.name.upper()

    @property
    def is_switch(self) -> bool:
        return self.parse is switch

    def read(self, text: str, source: str | None = None) -> Any:
        """The value of one flag or variable. `source` names it in an error; the flag by default."""
        try:
            value = self.parse(text)
        except ValueError as error:
            raise UserError(f"{source or self.flag}: {error}") from None
        return (value,) if self.repeats else value

    def texts(self, value: Any) -> list[str]:
        """The inverse of `read`: one text for each flag needed."""
        return [(self.render or _plain)(item) for item in (value if self.repeats else [value])]

    def flags(self, value: Any) -> list[str]:
        if self.is_switch:
            return [self.flag if value else "--no-" + self.flag[2:]]
        return [f"{self.flag}={text}" for text in self.texts(value)]


def _plain(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.15g}"
    return cpulist.render_ordered(value) if isinstance(value, tuple) else str(value)


def option(
    default: Any,
    parse: Parser,
    help: str,
    metavar: str = "",
    *,
    bare: str | None = None,
    repeats: bool = False,
    render: Callable[[Any], str] | None = None,
) -> Any:
    """A field of a settings dataclass. With the parser `switch` it is a `--flag/--no-flag`."""
    described = Option("", default, parse, help, metavar, bare, repeats, render)
    return dataclasses.field(default=default, metadata={"option": described})


def switch(value: str) -> bool:
    try:
        return SWITCH_WORDS[value.strip().lower()]
    except KeyError:
        raise ValueError(f"{shown(value)} is not a switch; use on or off") from None


def text(value: str) -> str:
    if not value.strip() or "\0" in value:
        raise ValueError("the value is empty or not text; give one, or leave the setting out")
    return value


def number(low: int, high: int) -> Parser:
    def parse(value: str) -> int:
        if not re.fullmatch(r"\d{1,18}", value.strip(), re.ASCII) or not low <= int(value) <= high:
            raise ValueError(f"{shown(value)} is not allowed; use a whole number from {low} to {high}")
        return int(value)

    return parse


def choice(*names: str, otherwise: Parser | None = None) -> Parser:
    """One of `names` in any letter case, or else what `otherwise` accepts."""

    def parse(value: str) -> Any:
        if value.strip().lower() in names:
            return value.strip().lower()
        hint = f"{shown(value)} is not known; use one of {', '.join(names)}"
        if otherwise is None:
            raise ValueError(hint)
        try:
            return otherwise(value)
        except ValueError as error:
            raise ValueError(f"{hint}, or {str(error).rpartition('; use ')[2]}") from None

    return parse


def id_list(value: str) -> tuple[int, ...]:
    ids = cpulist.parse_ordered(value)
    if not ids:
        raise ValueError("the list is empty; write a list like 0-3,8")
    return ids


def duration(value: str) -> float:
    """Seconds, from `90`, `90s`, `200ms`, `5m`, `2h` or `1d`."""
    units = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s|min|m|h|d)?", value.strip().lower()[:40], re.ASCII)
    seconds = float(found[1]) * units[found[2] or "s"] if found else math.inf
    if seconds > 366 * 86400:
        raise ValueError(f"{shown(value)} is not a time of up to a year; use one like 30s, 5m or 2h")
    return seconds


def assignment(value: str) -> tuple[str, str]:
    name, equals, content = value.partition("=")
    if not equals or "\0" in content or not re.fullmatch(r"[A-Za-z_]\w*", name.strip(), re.ASCII):
        raise ValueError(f"{shown(value)} is not a variable with a value; use NAME=VALUE")
    return name.strip(), content
