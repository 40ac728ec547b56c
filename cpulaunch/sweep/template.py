"""The script's arguments and variables, with {placeholders} for a run's values."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cpulaunch.errors import UserError, nearest, shown

_BUILT_IN = ("run", "run_dir")
_NAME = r"[^\W\d][\w.-]*"
# {{name}} stands for {name}. ${name} is Hydra's or a shell's.
_BRACES = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{([^{{}}]+)\}}")

Values = dict[str, str]  # by the parameter's plain name


def plain_name(name: str) -> str:
    """`Learning Rate`, `learning-rate` and `learning_rate` are one parameter."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def check_names(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if "{" in name or "}" in name:
            raise UserError(f"a parameter cannot be named {shown(name)}; leave out the braces")
        if name in seen:
            raise UserError(f"the parameter {shown(name)} is given twice; give it once, with all of its values")
        seen.add(name)


class Template(NamedTuple):
    args: Sequence[str]
    env: Sequence[tuple[str, str]] = ()

    def braced(self) -> dict[str, str]:
        """What stands in single braces, by its plain name."""
        texts = (*self.args, *(value for _, value in self.env))
        return {plain_name(found[2]): found[2] for text in texts for found in _BRACES.finditer(text) if found[2]}

    def check(self, names: Collection[str]) -> None:
        braced = self.braced()
        for name, written in braced.items():
            if name not in (*names, *_BUILT_IN) and re.fullmatch(_NAME, written):
                close = nearest(name, [*names, *_BUILT_IN])
                fix = f"did you mean {{{close}}}?" if close else f"add it, or write {{{{{written}}}}} to pass it on"
                raise UserError(f"{shown('{' + written + '}')} names no parameter; {fix}")
        for name in names:
            if name not in (*braced, "run"):
                fix = "put it in braces among the script's arguments, or remove it (in a file, # before it will do)"
                raise UserError(f"the parameter {shown(name)} is not used; {fix}")

    def filled(self, values: Mapping[str, str]) -> Template:
        """In one pass, so that braces in a value stay as they are."""

        def fill(text: str) -> str:
            if "{" not in text:
                return text
            return _BRACES.sub(lambda found: found[1] or values.get(plain_name(found[2]), found[0]), text)

        return Template([fill(word) for word in self.args], [(name, fill(value)) for name, value in self.env])
