"""Substitutes for rm, mv, cp, tee and mkdir, which a trial finds first on its PATH.

They cover wrapper scripts and `os.system`. Where no existing file is at stake and the kernel allows it, the real
program runs.
"""

from __future__ import annotations

import json
import os
import posix
import shutil
import sys
from typing import NoReturn

from . import divert
from .mirror import View

TAKE_VALUES = {"-t": "target", "--target-directory": "target", "-m": "", "--mode": "", "-S": "", "--suffix": ""}


class Command:
    def __init__(self, name: str, args: list[str]) -> None:
        self.name, self.args = name, args
        self.options: list[str] = []
        self.operands: list[str] = []
        self.target: str | None = None
        remaining = iter(args)
        for word in remaining:
            option, equals, value = word.partition("=")
            if word == "--":
                self.operands.extend(remaining)
            elif option in TAKE_VALUES:
                value = value if equals else next(remaining, "")
                self.target = value if TAKE_VALUES[option] else self.target
            else:
                (self.options if word.startswith("-") and word != "-" else self.operands).append(word)

    def has(self, letters: str, long: str) -> bool:
        return any(word == long or (word[1] != "-" and set(letters) & set(word)) for word in self.options)

    def transfers(self) -> list[tuple[str, str]]:
        *sources, folder = [*self.operands, self.target] if self.target else self.operands or [""]
        into = os.path.isdir(folder) and not self.has("T", "--no-target-directory")
        return [
            (source, os.path.join(folder, os.path.basename(source.rstrip("/"))) if into else folder)
            for source in sources
        ]

    def run_real(self, args: list[str]) -> NoReturn:
        own = os.path.dirname(os.path.abspath(sys.argv[0]))
        folders = [path for path in os.get_exec_path() if os.path.abspath(path) != own]
        program = shutil.which(self.name, path=os.pathsep.join(folders)) or f"/bin/{self.name}"
        posix.execv(program, [self.name, *args])


def _is_diverted(view: View, path: str) -> bool:
    entry = view.find(path)
    parent = view.find(os.path.dirname(entry.name))
    return not entry.direct and (view.is_only_way or view.has_diverted(entry) or parent.place != parent.name)


def _remove(command: Command) -> None:
    for path in command.operands:
        if os.path.isdir(path) and not os.path.islink(path) and command.has("rR", "--recursive"):
            shutil.rmtree(path)
        elif os.path.lexists(path) or not command.has("f", "--force"):
            os.remove(path)


def _copy(view: View, command: Command) -> None:
    transfers = command.transfers()
    # Staging data to a new place stays real, so that tar and the like can read it.
    if not any(os.path.lexists(new) or _is_diverted(view, new) or _is_diverted(view, old) for old, new in transfers):
        command.run_real(command.args)
    for old, new in transfers:
        if os.path.isdir(old):
            shutil.copytree(old, new, dirs_exist_ok=True)
        elif not (command.has("n", "--no-clobber") and os.path.lexists(new)):
            shutil.copy(old, new)


def _carry_out(view: View, command: Command) -> None:
    if command.name == "rm":
        _remove(command)
    elif command.name == "cp":
        _copy(view, command)
    elif command.name == "mv":
        for old, new in command.transfers():
            shutil.move(old, new)
    elif command.name == "tee":
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if command.has("a", "--append") else os.O_TRUNC)
        command.run_real([*command.options, "--", *(view.for_writing(path, flags) for path in command.operands)])
    elif any(_is_diverted(view, path) for path in command.operands):
        for path in command.operands:
            os.makedirs(path, exist_ok=command.has("p", "--parents"))
    else:
        command.run_real(command.args)  # The shell's own `cd` and `>` need a real folder.


def main(config: str) -> None:
    command = Command(os.path.basename(sys.argv[0]), sys.argv[1:])
    try:
        _carry_out(divert(json.loads(config)), command)
    except OSError as error:
        sys.exit(f"{command.name} (in a cpulaunch trial): {error}")
