"""The entry point. A launch goes straight through; only the other commands load typer."""

from __future__ import annotations

import gc
import os
import sys
from typing import NoReturn

from cpulaunch import __version__
from cpulaunch.cli import COMMANDS, COMPLETION_FLAGS
from cpulaunch.console import say
from cpulaunch.errors import UserError

_PLAN = {"--dry-run": 0, "--json": 0, "--shell": 0, "--sysroot": 1}
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main() -> NoReturn:
    try:
        status = _dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except UserError as error:
        say(str(error).replace("\n", "\\n"))
        status = error.status
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE)
    sys.exit(status)


def _dispatch(words: list[str]) -> int:
    # An existing file wins over a command of the same name.
    command = words[0] if words and words[0] in COMMANDS and not os.path.isfile(words[0]) else None
    if command not in (None, "run") or not words or words[0] in COMPLETION_FLAGS:
        return _typer(words or ["--help"])
    gc.disable()  # nothing here is garbage yet, and collecting costs a tenth of the start
    from cpulaunch.cli.invocation import parse
    from cpulaunch.cli.run import run

    invocation, own = parse(words[1:] if command else words, {"--help": 0, "--version": 0, **_PLAN}, os.environ)
    gc.enable()
    if "--version" in own:
        print(f"cpulaunch {__version__}")
        return 0
    if "--help" in own:
        return _typer(["--help"])
    if "--dry-run" in own:
        words = words[1:] if command else words
        words.remove(next(word for word in words if word.replace("_", "-") == "--dry-run"))
        return _typer(["plan", *words])
    if own:
        raise UserError(f"{own[0]} shows a plan and starts nothing; add --dry-run, or use `cpulaunch plan`")
    return run(invocation)


def _typer(words: list[str]) -> int:
    from cpulaunch.cli.app import run_command

    return run_command(words)
