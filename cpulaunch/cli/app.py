"""The typer application: completion, and every command but the launch itself."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, Optional, get_type_hints

import typer

from cpulaunch.cli import COMMANDS, COMPLETION_FLAGS, HELP_FLAGS, help
from cpulaunch.cli.invocation import Invocation, parse
from cpulaunch.errors import BAD_INPUT, UserError
from cpulaunch.settings import OPTIONS

_WITHOUT_LAUNCH_FLAGS = ("topo", "watch")


def _launch(dry_run: bool = typer.Option(False, "--dry-run")) -> None:
    """Run a script: the long form of `cpulaunch SCRIPT`."""


def _with_launch_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the launch flags among its parameters, for completion. `parse` is what reads them."""
    hints, own = get_type_hints(function, include_extras=True), _own_flags(function)
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    parameters += [
        inspect.Parameter(
            f"launch_{option.name}",
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(
                None, "/".join([option.flag, *option.flags(False)]) if option.is_switch else option.flag
            ),
            annotation=Optional[bool] if option.is_switch else Optional[str],
        )
        for option in OPTIONS.values()
        if option.flag not in own
    ]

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
        **dict.fromkeys(HELP_FLAGS, 0),
        **{flag: int(not own.is_flag) for own in options for flag in (*own.opts, *own.secondary_opts)},
    }


def _completing_app() -> Any:
    app = typer.Typer()
    app.callback()(_with_launch_flags(_launch))
    for name in COMMANDS:
        function = _function(name)
        app.command(name)(function if name in _WITHOUT_LAUNCH_FLAGS else _with_launch_flags(function))
    return typer.main.get_command(app)


def run_command(words: list[str]) -> int:
    name, arguments, invocation = words[0], words[1:], Invocation()
    if name in COMPLETION_FLAGS or "_CPULAUNCH_COMPLETE" in os.environ:
        return _main(_completing_app(), words, "cpulaunch", invocation)
    if name in HELP_FLAGS:
        docs = {command: inspect.getdoc(_function(command)) or "" for command in COMMANDS}
        print(help.overview(docs, everything=name == "--help-all"))
        return 0
    function = _function(name)
    if name not in _WITHOUT_LAUNCH_FLAGS:
        invocation, arguments = parse(arguments, _own_flags(function), os.environ if name == "plan" else {})
    if {*HELP_FLAGS, "-h"} & {*arguments}:
        print(help.of_command(name, _command(function), name not in _WITHOUT_LAUNCH_FLAGS, "--help-all" in arguments))
        return 0
    return _main(_command(function), arguments, f"cpulaunch {name}", invocation)


def read_options(name: str, words: Sequence[str]) -> tuple[Invocation, list[str], dict[str, Any]]:
    """Without running that command: its launch, its own words, and the values that they give its parameters."""
    function = _function(name)
    invocation, own = parse(words, _own_flags(function))
    with _usage_errors(f"cpulaunch {name}"):
        return invocation, own, _command(function).make_context(name, list(own)).params


def _main(command: Any, words: list[str], name: str, invocation: Invocation) -> int:
    with _usage_errors(name):
        status = command.main(words, prog_name=name, standalone_mode=False, obj=invocation)
    return status if isinstance(status, int) else 0


@contextlib.contextmanager
def _usage_errors(name: str) -> Iterator[None]:
    try:
        yield
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        # click's usage errors, whose class lives in another place in each release of typer.
        if not hasattr(error, "format_message"):
            raise
        raise UserError(f"{error.format_message().rstrip('.')}; see `{name} --help`", BAD_INPUT) from None
