"""A setting is declared once, and is then a flag, a variable and a profile key. The parsers of values are here too."""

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
MAX_NODES = 100_000
REPORT_ENDINGS = (".json", ".html", ".htm")
YEAR = 366 * 86400
WARNING_SIGNALS = ("usr1", "usr2", "term", "int", "hup")
_CLOCK = r"(?:(\d+)[-:])?(\d+):([0-5]?\d):([0-5]?\d)"
_DAYS_AND_HOURS = r"(\d+)-(\d+)(?::([0-5]?\d))?()"
_UNITS = "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in ("d", "h", "m(?:in)?", "s"))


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


def lowercase(value: str) -> str:
    return text(value).strip().lower()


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
    if seconds > YEAR:
        raise ValueError(f"{shown(value)} is not a time of up to a year; use one like 30s, 5m or 2h")
    return seconds


def assignment(value: str) -> tuple[str, str]:
    name, equals, content = value.partition("=")
    if not equals or "\0" in content or not re.fullmatch(r"[A-Za-z_]\w*", name.strip(), re.ASCII):
        raise ValueError(f"{shown(value)} is not a variable with a value; use NAME=VALUE")
    return name.strip(), content


def raw_affinity(value: str) -> str:
    value = value.strip()
    keyword = value.lower() in ("cores", "threads", "sockets", "close", "spread", "balanced", "disabled")
    if not (keyword or value[:1].isdigit() or any(mark in value for mark in "{,=(")):
        raise ValueError(f"{shown(value)}; use a raw value of OMP_PLACES, GOMP_CPU_AFFINITY or KMP_AFFINITY")
    return value


def node_range(value: str) -> tuple[int, int]:
    low, colon, high = value.partition(":")
    count = number(1, MAX_NODES)
    least, most = count(low), count(high if colon else low)
    if least > most:
        raise ValueError(f"{shown(value)} falls; write the smaller count first, like 2:4")
    return least, most


def render_range(nodes: tuple[int, int]) -> str:
    return str(nodes[0]) if nodes[0] == nodes[1] else f"{nodes[0]}:{nodes[1]}"


def address(value: str) -> str:
    host = value.strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"\w[\w.-]{0,252}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[\w:.%]{0,60}", host, re.ASCII):
        raise ValueError(f"{shown(value)} is not a host; use a name or an IP address, without a port")
    return host


def split_endpoint(value: str) -> tuple[str, int | None]:
    """`host`, `host:port` or `[v6 address]:port`."""
    host, colon, port = value.strip().rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        return address(value), None
    return address(host), number(0, 65535)(port)


def endpoint(value: str) -> str:
    if not value.startswith("/"):  # with store_type=file the endpoint is a path
        split_endpoint(value)
    return value.strip()


def rendezvous_options(value: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(key.strip() and content.strip() for key, _, content in pairs):
        raise ValueError(f"{shown(value)} is not a list of options; use key=value,key=value")
    return {key.strip(): content.strip() for key, _, content in pairs}


def rendezvous_text(value: str) -> str:
    rendezvous_options(value)
    return value


def network_timeout(value: str) -> float:
    seconds = duration(value)
    if seconds < 2:
        raise ValueError(f"{shown(value)} is too short for nodes to answer; use 2s or more")
    return seconds


def report_path(value: str) -> str:
    # This also keeps `--report train.py` from overwriting the script.
    if not text(value).lower().endswith(REPORT_ENDINGS):
        raise ValueError(f"{shown(value)} names no kind of report; use a name that ends in .json or .html")
    return value


def period(value: str) -> float:
    seconds = duration(value)
    if seconds < 0.05:
        raise ValueError(f"{shown(value)} is too short; use 50ms or more")
    return seconds


def walltime(value: str) -> int:
    """Seconds, from `24:00:00`, `1-12:00:00`, `1-12` or `1h30m`."""
    written = value.strip().lower()[:40]
    if re.fullmatch(r"\d+(:\d+)?", written, re.ASCII):
        raise ValueError(
            f"{shown(value)} means another time on each scheduler; use HH:MM:SS, or a unit as in 90m or 24h"
        )
    for pattern in (_CLOCK, _DAYS_AND_HOURS, _UNITS):
        found = re.fullmatch(pattern, written, re.ASCII)
        if found:
            seconds = round(sum(float(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1))))
            if 1 <= seconds <= YEAR:
                return seconds
    raise ValueError(f"{shown(value)} is not a time from a second to a year; use one like 24:00:00, 2-00:00:00 or 36h")


def margin_seconds(value: str) -> int:
    return walltime(value.strip() + "s" if value.strip().isdigit() else value)


def signal_name(value: str) -> str:
    return str(choice(*WARNING_SIGNALS)(value.strip().lower().removeprefix("sig"))).upper()
