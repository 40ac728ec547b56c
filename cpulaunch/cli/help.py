"""The text of --help, with examples and the main options, and of --help-all, which adds all others by topic."""

from __future__ import annotations

import inspect
import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cpulaunch.settings import AREAS, OPTIONS
from cpulaunch.settings.accelerations import FAST
from cpulaunch.settings.option import Option

_INTRODUCTION = """\
Usage: cpulaunch [OPTIONS] SCRIPT [ARGS]...
       cpulaunch COMMAND [--help]

Launch PyTorch training on CPUs. SCRIPT is a Python script or any program.
Options go before it. Each is also a variable: --threads is CPULAUNCH_THREADS.

Examples:
  cpulaunch train.py --epochs 3     instead of `python train.py --epochs 3`
  cpulaunch --fast train.py         also speed up the training step
  cpulaunch --ddp train.py          one DDP rank per socket, instead of torchrun
  cpulaunch --watch train.py        see why a job is slow
  cpulaunch tune train.py           find the fastest settings, and keep them
  cpulaunch sweep --param lr=0.1,0.01 train.py --lr {lr}
                                    many runs, each on cores of its own
  cpulaunch batch --walltime 24h --requeue 6 --submit train.py
                                    a week of training in jobs of a day"""
_MAIN_FLAGS = (
    *("--fast", "--ddp", "--threads", "--sockets"),
    *("--workers", "--watch", "--requeue", "--dry-run", "--quiet"),
)
_TOPICS = {
    "Placement": "Cores and memory",
    "Ranks": "Several ranks",
    "Nodes": "Several nodes",
    "Accelerations": "Other accelerations, and DataLoaders",
}
_FAST_TOPIC = "Parts of --fast (each works alone; --no-NAME leaves one out)"
_ARGUMENTS = {
    "topo": "",
    "kernel": "",
    "watch": " PID",
    **dict.fromkeys(("plan", "env", "doctor"), " [SCRIPT [ARGS]...]"),
}
_COMMAND_COLUMN, _TEXT_COLUMN, _MAX_WIDTH = 11, 28, 110


class Row(NamedTuple):
    topic: str
    flag: str
    label: str
    text: str


_TARGET_ROWS = (
    Row("General", "--module", "-m, --module", "SCRIPT is a module, as with python -m."),
    Row("General", "--no-python", "--no-python", "Execute SCRIPT itself."),
)
_OVERVIEW_ROWS = (
    Row("General", "--dry-run", "--dry-run", "Show the plan and start nothing."),
    Row("General", "--version", "--version", "Show the version."),
    Row("General", "--install-completion", "--install-completion", "Complete flags in your shell."),
    Row("General", "--show-completion", "--show-completion", "Print the script that does so."),
)


def overview(commands: Mapping[str, str], everything: bool) -> str:
    """`commands` holds each one's docstring."""
    rows = {row.flag: row for row in (*_launch_rows(), *_OVERVIEW_ROWS)}
    main = [rows.pop(flag)._replace(topic="Main options") for flag in _MAIN_FLAGS]
    listed = [Row("Commands", name, name, re.split(r"(?<=\.)\s", doc)[0]) for name, doc in commands.items()]
    rest = _sections(rows.values()) if everything else ["`cpulaunch --help-all` lists every option."]
    return "\n\n".join([_INTRODUCTION, *_sections([*main, *listed]), *rest])


def of_command(name: str, command: Any, takes_launch_flags: bool, everything: bool) -> str:
    """`command` is typer's."""
    parameters = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
    rows = [_own_row(parameter) for parameter in parameters if parameter.param_type_name == "option"]
    more = [f"It takes launch options too; `cpulaunch {name} --help-all` lists them."] * takes_launch_flags
    if more and everything:
        more = []
        own = {flag for parameter in parameters for flag in parameter.opts}
        launch = (row for row in _launch_rows() if row.flag not in own)
        rows += [row._replace(topic=f"Launch options: {row.topic[0].lower()}{row.topic[1:]}") for row in launch]
    usage = f"Usage: cpulaunch {name} [OPTIONS]{_ARGUMENTS.get(name, ' SCRIPT [ARGS]...')}"
    first, *rest = inspect.cleandoc(command.help).split("\n\n")
    return "\n\n".join([usage, textwrap.fill(first, _width()), *rest, *_sections(rows), *more])


def _launch_rows() -> list[Row]:
    rows = []
    for area in AREAS:
        for name in area.__dataclass_fields__:
            topic = _FAST_TOPIC if name in ("fast", *FAST) else _TOPICS.get(area.__name__, area.__name__)
            rows.append(Row(topic, OPTIONS[name].flag, _label(OPTIONS[name]), OPTIONS[name].help))
    return [*rows, *_TARGET_ROWS]


def _label(option: Option) -> str:
    if option.is_switch and option.default:
        return f"{option.flag}, --no-{option.flag[2:]}"
    return f"{'-q, ' * (option.name == 'quiet')}{option.flag} {option.metavar}".strip()


def _own_row(parameter: Any) -> Row:
    label, text = ", ".join([*parameter.opts, *parameter.secondary_opts]), parameter.help or ""
    if not parameter.is_flag:
        label += f" {parameter.metavar or 'VALUE'}"
        if parameter.default not in (None, "") and "Default" not in text:
            text += f" Default: {parameter.default}."
    return Row(parameter.rich_help_panel or "Options", parameter.opts[0], label, text)


def _width() -> int:
    return max(60, min(_MAX_WIDTH, shutil.get_terminal_size((_MAX_WIDTH, 0)).columns - 1))


def _sections(rows: Iterable[Row]) -> list[str]:
    topics: dict[str, list[str]] = {}
    for row in rows:
        lines = topics.setdefault(row.topic, [f"{row.topic}:"])
        column = _COMMAND_COLUMN if row.topic == "Commands" else _TEXT_COLUMN
        lead, indent = f"  {row.label}  ".ljust(column), " " * column
        if len(lead) > column:
            lines.append(lead.rstrip())
            lead = indent
        lines += textwrap.wrap(
            row.text, _width(), initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
        )
    return ["\n".join(lines) for lines in topics.values()]
