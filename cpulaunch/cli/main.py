"""The entry point. A launch goes straight through; only the other commands load typer."""

from __future__ import annotations

import gc
import os
import sys
from typing import NoReturn

from cpulaunch import __version__
from cpulaunch.cli import COMMANDS, COMPLETION_FLAGS, HELP_FLAGS
from cpulaunch.console import fill_closed_streams, say
from cpulaunch.errors import UserError, explained

_PLAN = {"--dry-run": 0, "--json": 0, "--shell": 0, "--sysroot": 1}
_OWN = {**dict.fromkeys((*HELP_FLAGS, "--version"), 0), **_PLAN}
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main() -> NoReturn:
    try:
        fill_closed_streams()
        status = _dispatch(sys.argv[1:])
        _flush_stdout()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE)
    except (UserError, OSError) as error:
        problem = explained(error)
        say(str(problem).replace("\n", "\\n"))
        status = problem.status
        try:
            _flush_stdout()
        except OSError:
            os._exit(status)  # or Python would try again, and complain
    sys.exit(status)


def _flush_stdout() -> None:
    if sys.stdout:
        sys.stdout.flush()


def _dispatch(arguments: list[str]) -> int:
    # An existing file wins over a command of the same name.
    command = arguments[0] if arguments and arguments[0] in COMMANDS and not os.path.isfile(arguments[0]) else None
    if command not in (None, "run") or not arguments or arguments[0] in COMPLETION_FLAGS:
        return _typer(arguments or ["--help"])
    gc.disable()  # nothing here is garbage yet, and collecting costs a tenth of the start
    from cpulaunch.cli.invocation import parse
    from cpulaunch.cli.run import run

    invocation, own = parse(arguments[1:] if command else arguments, _OWN, os.environ)
    gc.enable()
    if "--version" in own:
        print(f"cpulaunch {__version__}")
        return 0
    if asked := [flag for flag in own if flag in HELP_FLAGS]:
        return _typer(asked[-1:])
    if "--dry-run" in own:
        arguments = arguments[1:] if command else arguments
        arguments.remove(next(argument for argument in arguments if argument.replace("_", "-") == "--dry-run"))
        return _typer(["plan", *arguments])
    if own:
        raise UserError(f"{own[0]} shows a plan and starts nothing; add --dry-run, or use `cpulaunch plan`")
    return run(invocation)


def _typer(arguments: list[str]) -> int:
    from cpulaunch.cli.app import run_command

    if sys.stdout is None:
        say("stdout is closed, so what this command prints is lost")
    return run_command(arguments)
