"""Splits a command line at the target and reads the launch flags.

typer would take `--ddp train.py` for a flag with its value, and importing it costs most of the time
that a launch may take.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from cpulaunch.cli.invocation import Invocation
from cpulaunch.errors import UserError, nearest, shown
from cpulaunch.model import Note
from cpulaunch.settings import OPTIONS
from cpulaunch.settings.option import SWITCH_WORDS, Option

_BY_FLAG = {option.flag: option for option in OPTIONS.values()}
_SHORT = {"-q": "--quiet", "-h": "--help", "-u": "--env=PYTHONUNBUFFERED=1"}


def split(words: Sequence[str], own: Mapping[str, int]) -> tuple[Invocation, list[str]]:
    """The launch, and the command's `own` flags, which map to the number of values that each takes."""
    rest = deque(words)
    given: dict[str, Any] = {}
    kept: list[str] = []
    foreign: list[tuple[str, str | None]] = []
    module = no_python = False
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.popleft()
        if word == "--":
            break
        flag, equals, attached = _SHORT.get(word, word).partition("=")
        flag = flag.replace("_", "-")
        value = attached if equals else None
        if flag in ("-m", "--module"):
            module = True
            rest.extendleft([attached] if equals else [])
        elif word.startswith("-m"):
            module = True
            rest.appendleft(word[2:])
        elif flag == "--no-python":
            no_python = True
        elif flag in own:
            kept += [flag + equals + attached] if equals or not own[flag] else [flag, _value(flag, rest)]
        elif option := _BY_FLAG.get(flag):
            parsed = option.read(_own_value(option, rest) if value is None else value)
            given[option.name] = given.get(option.name, ()) + parsed if option.repeats else parsed
        elif (option := _BY_FLAG.get(flag.replace("--no-", "--", 1))) and option.is_switch and not equals:
            given[option.name] = False
        else:
            foreign.append((flag, _foreign_value(flag, value, rest, own)))
    notes: list[Note] = []
    if foreign:
        from cpulaunch.cli.dropin import translate

        given, notes = translate(foreign, given)
    return Invocation(given, ("-m",) * module + tuple(rest), no_python, tuple(notes)), kept


def _value(flag: str, rest: deque[str]) -> str:
    if not rest:
        raise UserError(f"{flag} needs a value; see `cpulaunch --help`")
    return rest.popleft()


def _own_value(option: Option, rest: deque[str]) -> str:
    bare = "on" if option.is_switch else option.bare
    if bare is None:
        return _value(option.flag, rest)
    if not rest or rest[0].startswith("-"):
        return bare
    if option.is_switch:
        # `true` and `yes` are programs too.
        return (
            rest.popleft()
            if rest[0].lower() in SWITCH_WORDS and rest[0].lower() not in ("true", "false", "yes")
            else bare
        )
    if rest[0].isdecimal():
        return rest.popleft()
    try:
        option.parse(rest[0])
    except ValueError as error:
        from cpulaunch.probe.programs import which

        # A plain word that is no program, with a script after it, is a mistyped value.
        if len(rest) > 1 and rest[0].isalnum() and not (os.path.exists(rest[0]) or which(rest[0], os.environ)):
            raise UserError(f"{option.flag}: {error}") from None
        return bare
    return rest.popleft()


def _foreign_value(flag: str, value: str | None, rest: deque[str], own: Mapping[str, int]) -> str | None:
    from cpulaunch.cli.dropin import arity

    count = arity(flag)
    if count is None:
        close = nearest(flag, [*_BY_FLAG, *own])
        fix = (
            f"did you mean {close}?" if close else "see `cpulaunch --help`; the script's own options go after its name"
        )
        raise UserError(f"no such option: {shown(flag)}; {fix}")
    if value is not None or count == 0:
        return value
    values = [_value(flag, rest)]
    while count == -1 and rest and rest[0].isdecimal():
        values.append(rest.popleft())
    return ",".join(values)
