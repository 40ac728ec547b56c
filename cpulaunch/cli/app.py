"""The typer application: help, completion, and every command but the launch itself."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, Optional

import typer

from cpulaunch.cli import COMMANDS
from cpulaunch.cli.invocation import Invocation, parse
from cpulaunch.errors import BAD_INPUT, UserError
from cpulaunch.settings import AREAS, OPTIONS

_WITHOUT_LAUNCH_FLAGS = ("topo", "watch")
_PANELS = {"Watching": "Watch", "Nodes": "Many nodes"}


def _launch(
    target: Optional[list[str]] = typer.Argument(
        None,
        metavar="SCRIPT [ARGS]...",
        help="A Python or shell script, or any program, and its own arguments.",
    ),
    module: bool = typer.Option(False, "-m", "--module", help="SCRIPT is a module, as with python -m."),
    no_python: bool = typer.Option(False, "--no-python", help="Execute SCRIPT itself."),
    dry_run: bool = typer.Option(False, "--dry-run", help="Show the plan and start nothing."),
) -> None:
    """Run a script: the long form of `cpulaunch SCRIPT`."""


def _overview(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    """Launch PyTorch training on CPUs: `cpulaunch train.py` instead of `python train.py`.

    Options go before the script. Each is also a variable: --allocator is CPULAUNCH_ALLOCATOR.
    """


def _with_launch_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in that lists the launch flags too, for help and completion. `parse` does the parsing."""
    from typing import get_type_hints

    hints = get_type_hints(function, include_extras=True)
    own = _own_flags(function)
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    for area in AREAS:
        for option in (OPTIONS[name] for name in area.__dataclass_fields__ if OPTIONS[name].flag not in own):
            flag = f"{option.flag}/--no-{option.flag[2:]}" if option.is_switch and option.default else option.flag
            default = typer.Option(
                None,
                flag,
                help=option.help,
                metavar=option.metavar.strip("[]") or None,
                show_default=False,
                rich_help_panel=_PANELS.get(area.__name__, area.__name__),
            )
            kind = Optional[bool] if option.is_switch else Optional[str]
            parameters.append(
                inspect.Parameter(
                    f"launch_{option.name}", inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
                )
            )

    def described(**_: object) -> None:
        pass

    described.__doc__ = function.__doc__
    described.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    described.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return described


def _function(name: str) -> Callable[..., Any]:
    return _launch if name == "run" else getattr(import_module(f"cpulaunch.cli.{name}"), name)


def _command(function: Callable[..., Any]) -> Any:
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return typer.main.get_command(app)


def _own_flags(function: Callable[..., Any]) -> dict[str, int]:
    options = [param for param in _command(function).params if param.param_type_name == "option"]
    return {
        "--help": 0,
        **{flag: int(not own.is_flag) for own in options for flag in (*own.opts, *own.secondary_opts)},
    }


def _described(names: tuple[str, ...]) -> Any:
    app = typer.Typer(subcommand_metavar="SCRIPT [ARGS]... | COMMAND", rich_markup_mode="markdown")
    app.callback()(_with_launch_flags(_overview))
    for name in names:
        function = _function(name)
        app.command(name)(function if name in _WITHOUT_LAUNCH_FLAGS else _with_launch_flags(function))
    return typer.main.get_command(app)


def run_command(words: list[str]) -> int:
    name, arguments, invocation = words[0], words[1:], Invocation()
    if name not in COMMANDS or "_CPULAUNCH_COMPLETE" in os.environ:
        return _main(_described(COMMANDS), words, "cpulaunch", invocation)
    function = _function(name)
    if name not in _WITHOUT_LAUNCH_FLAGS:
        invocation, arguments = parse(arguments, _own_flags(function))
    if "--help" in arguments or "-h" in arguments:
        return _main(_described((name,)), [name, "--help"], "cpulaunch", invocation)
    return _main(_command(function), arguments, f"cpulaunch {name}", invocation)


def _main(command: Any, words: list[str], name: str, invocation: Invocation) -> int:
    try:
        status = command.main(words, prog_name=name, standalone_mode=False, obj=invocation)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        # click's usage errors, whose class lives in another place in each release of typer.
        if not hasattr(error, "format_message"):
            raise
        raise UserError(f"{error.format_message().rstrip('.')}; see `{name} --help`", BAD_INPUT) from None
    return status if isinstance(status, int) else 0
