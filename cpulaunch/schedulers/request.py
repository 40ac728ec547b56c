"""What a job asks of its scheduler."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass

from cpulaunch.errors import UserError, shown

MAX_DIRECTIVE_LENGTH = 900  # PBS cuts longer lines
DEFAULT_MARGIN = 300
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


@dataclass(frozen=True)
class Request:
    name: str
    nodes: int = 1
    cpus_per_node: int | None = None  # None for whole nodes
    walltime: int | None = None
    megabytes: int | None = None
    queue: str | None = None
    account: str | None = None
    parallel_environment: str | None = None
    directives: tuple[str, ...] = ()
    array: int | None = None  # tasks
    requeue: bool = False
    margin: int = DEFAULT_MARGIN

    def __post_init__(self) -> None:
        _require_one_line("--name", self.name)
        for directive in self.directives:
            _require_one_line("--directive", directive)
        for flag, word in (
            ("--queue", self.queue),
            ("--account", self.account),
            ("--pe", self.parallel_environment),
        ):
            if word is not None:
                _require_one_line(flag, word)
                if not re.fullmatch(r"[\w@][\w@.,:/+=*-]*", word):
                    raise UserError(f"{flag}: {shown(word)} is not a name; use one word, as your site lists it")
        if self.requeue and self.walltime is not None and self.margin >= self.walltime:
            raise UserError("--margin leaves no time to train; make it shorter than --walltime")

    @property
    def minutes(self) -> int | None:
        return None if self.walltime is None else math.ceil(self.walltime / 60)

    def memory(self, giga: str, mega: str) -> str | None:
        if self.megabytes is None:
            return None
        return f"{self.megabytes}{mega}" if self.megabytes % 1024 else f"{self.megabytes // 1024}{giga}"


def default_margin(time_limit: float | None) -> int:
    return DEFAULT_MARGIN if time_limit is None else max(1, min(DEFAULT_MARGIN, round(time_limit / 5)))


def megabytes(text: str, flag: str = "--mem") -> int:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.strip().lower(), re.ASCII)
    if not found or not float(found[1]):
        raise UserError(f"{flag}: {shown(text)} is not a size with a unit; use one like 196gb or 500M")
    return math.ceil(float(found[1]) * _MEGABYTES[found[2]])


def _require_one_line(flag: str, text: str) -> None:
    if len(text) > MAX_DIRECTIVE_LENGTH:
        raise UserError(f"{flag}: the value is too long; keep it within {MAX_DIRECTIVE_LENGTH} characters")
    if not text.strip():
        raise UserError(f"{flag}: the value is empty; give one, or leave the option out")
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in text):
        raise UserError(f"{flag}: {shown(text)} has a newline or control character; a directive is one line of text")
