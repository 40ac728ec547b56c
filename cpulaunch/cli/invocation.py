"""A command line, taken apart into the launch flags and the target.

typer would take `--ddp train.py` for a flag with its value, and importing it costs most of the time
that a launch may take.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cpulaunch.errors import UserError, nearest, shown
from cpulaunch.launch.job import Job, prepare
from cpulaunch.launch.target import resolve_target
from cpulaunch.model import Note, Target
from cpulaunch.settings import OPTIONS, Settings, from_variables
from cpulaunch.settings.option import SWITCH_WORDS, Option


@dataclass(frozen=True)
class Invocation:
    given: dict[str, Any] = field(default_factory=dict)  # settings from flags, by field name
    words: tuple[str, ...] = ()  # the target and its arguments; a module starts with -m
    no_python: bool = False
    notes: tuple[Note, ...] = ()  # about flags of other launchers

    @property
    def target(self) -> Target | None:
        """Raises UserError when it does not exist."""
        return resolve_target(self.words, os.environ, self.no_python) if self.words else None

    def required_target(self) -> Target:
        target = self.target
        if target is None:
            raise UserError("no script to run; name one after the options, like train.py or -m module")
        return target

    def chosen(self) -> dict[str, Any]:
        """Flags over CPULAUNCH_* variables."""
        return {**from_variables(os.environ), **self.given}

    def settings(self) -> Settings:
        """Without the profile."""
        return Settings(**self.chosen())

    def job(self, target: Target | None, sysroot: str | None = None) -> Job:
        """With the profile."""
        job = prepare(self.settings(), target, os.environ, sysroot=sysroot, profile_below=self.chosen())
        return job.with_notes(self.notes)


_BY_FLAG = {option.flag: option for option in OPTIONS.values()}
_FOREIGN_VARIABLES = ("PET_", "PYTHON_EXEC", "TORCH_ELASTIC_", "TORCHELASTIC_", "JOB_COMPLETION_INDEX", "WORLD_SIZE")
_SHORT = {"-q": "--quiet", "-h": "--help", "-u": "--env=PYTHONUNBUFFERED=1"}


def parse(
    words: Sequence[str], own: Mapping[str, int], environ: Mapping[str, str] = {}
) -> tuple[Invocation, list[str]]:
    """The launch, and the command's `own` flags, which map to the number of values that each takes.

    A command that stands in for torchrun passes `environ`, for the variables that torchrun reads.
    """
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
    if foreign or any(name.startswith(_FOREIGN_VARIABLES) for name in environ):
        from cpulaunch.cli.dropin import is_on, translate, variables_for

        environ, notes = variables_for(foreign, given, ("-m",) * module + tuple(rest), environ)
        given, unmet = translate(foreign, given, environ)
        notes += unmet
        module, no_python = module or is_on(environ, "PET_MODULE"), no_python or is_on(environ, "PET_NO_PYTHON")
    return Invocation(given, ("-m",) * module + tuple(rest), no_python, tuple(notes)), kept


def _value(flag: str, rest: deque[str]) -> str:
    if not rest:
        raise UserError(f"{flag} needs a value; see `cpulaunch --help-all`")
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
        from cpulaunch.process.commands import which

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
            f"did you mean {close}?"
            if close
            else "see `cpulaunch --help-all`; the script's own options go after its name"
        )
        raise UserError(f"no such option: {shown(flag)}; {fix}")
    if value is not None or count == 0:
        return value
    values = [_value(flag, rest)]
    while count == -1 and rest and rest[0].isdecimal():
        values.append(rest.popleft())
    return ",".join(values)
