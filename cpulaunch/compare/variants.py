"""Reads `--variant` and `--vary` into the list of launches to compare."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cpulaunch.errors import UserError, nearest, shown
from cpulaunch.profile.file import field_name
from cpulaunch.settings import OPTIONS
from cpulaunch.trials.experiment import NOT_IN_TRIALS, merged

PLAIN = "plain python"
DEFAULT = "default"
MAX_VARIANTS = 64
UNSET = ("", "default")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")

FlagReader = Callable[[list[str]], dict[str, Any]]


class Variant(NamedTuple):
    name: str
    values: dict[str, Any] | None  # None for plain python


def _checked(values: dict[str, Any], source: str) -> dict[str, Any]:
    for name in NOT_IN_TRIALS.intersection(values):
        raise UserError(f"{source}: trials run without {OPTIONS[name].flag}; leave it out")
    return values


def _named(text: str, read_flags: FlagReader) -> Variant:
    """`NAME=FLAGS`, or flags alone. Raw variables may stand among the flags, as `VARIABLE=VALUE`."""
    name, equals, flags = text.strip().partition("=")
    if name.startswith("-") or (_VARIABLE.fullmatch(name) and "_" in name):
        name, flags = text.strip(), text
    elif not equals and name.lower() != DEFAULT:
        raise UserError(f"--variant: {shown(text)} has no flags; write it like 'small=--threads 4'")
    try:
        argv = shlex.split(flags)
    except ValueError as error:
        raise UserError(f"--variant {shown(text)}: {str(error).lower()}; check its quotes") from None
    spelled: list[str] = []
    for word in argv:
        is_raw = "=" in word and _VARIABLE.fullmatch(word.partition("=")[0]) and spelled[-1:] != ["--env"]
        spelled.append(f"--env={word}" if is_raw else word)
    return Variant(name.strip() or flags.strip() or DEFAULT, _checked(read_flags(spelled), "--variant"))


def _axis(text: str) -> list[Variant]:
    """`KEY=A,B`. Values with commas of their own are set apart by semicolons."""
    key, equals, rest = (part.strip() for part in text.partition("="))
    name = field_name(key)
    is_raw = bool(_VARIABLE.fullmatch(key)) and name not in OPTIONS
    if not is_raw and name not in OPTIONS:
        close = nearest(name, OPTIONS)
        fix = f"did you mean {close.replace('_', '-')!r}?" if close else "use a flag's name, or a variable in capitals"
        raise UserError(f"--vary: {shown(key)} is not a setting; {fix}")
    if not equals and not is_raw and OPTIONS[name].is_switch:
        rest = "off,on"
    if not rest:
        raise UserError(f"--vary {key} has no values; write it like threads=4,8")
    texts = rest.rstrip(";").split(";") if ";" in rest else rest.rstrip(",").split(",")
    label = key if is_raw else name.replace("_", "-")
    choices = []
    for value in dict.fromkeys(map(str.strip, texts)):
        if value.lower() in UNSET:
            choices.append(Variant(f"{label}={DEFAULT}", {}))
        else:
            option, given = (OPTIONS["env"], f"{key}={value}") if is_raw else (OPTIONS[name], value)
            values = {option.name: option.read(given, f"--vary {label}")}
            choices.append(Variant(f"{label}={value}", _checked(values, "--vary")))
    return choices


def read_variants(named: Sequence[str], grid: Sequence[str], read_flags: FlagReader) -> list[Variant]:
    """Plain python, then the named ones, then the grid. With neither, the default launch."""
    axes = [_axis(text) for text in grid]
    keys = [axis[0].name.partition("=")[0] for axis in axes]
    if len(set(keys)) < len(keys):
        raise UserError(f"--vary names {max(keys, key=keys.count)} twice; give all its values at once")
    count = len(named) + (math.prod(map(len, axes)) if axes else 0)
    if count > MAX_VARIANTS:
        raise UserError(f"that makes {count} variants, and the limit is {MAX_VARIANTS}; vary less, or use tune")
    variants = [Variant(PLAIN, None), *(_named(text, read_flags) for text in named)]
    for cell in itertools.product(*axes) if axes else ():
        values: dict[str, Any] = {}
        for choice in cell:
            values = merged(values, choice.values or {})
        variants.append(Variant(" ".join(choice.name for choice in cell), values))
    names = [variant.name for variant in variants]
    if len(set(names)) < len(names):
        raise UserError(f"two variants are named {shown(max(names, key=names.count))}; rename one")
    return variants if count else [*variants, Variant(DEFAULT, {})]
