"""cpulaunch doctor"""

import json
from typing import Annotated

import typer

from cpulaunch.doctor import checks_as_json, examine, exit_status
from cpulaunch.doctor.checks import FAIL, INFO, OK, WARN, Check
from cpulaunch.formatting import counted

_STYLES = {OK: "green", INFO: "blue", WARN: "yellow", FAIL: "bold red"}


def doctor(
    ctx: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
) -> None:
    """Check this machine and environment before a long job. Takes the launch flags that the job will use."""
    checks = examine(ctx.obj.job(ctx.obj.target))
    if as_json:
        print(json.dumps(checks_as_json(checks), indent=2))
    else:
        _print_table(checks)
    raise typer.Exit(exit_status(checks, strict))


def _print_table(checks: list[Check]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    if not console.is_terminal:
        console.width = 200  # in a log, a line per fact is easier to search and to paste from
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for check in checks:
        text = Text.assemble(check.summary, (f"\n-> {check.fix}" if check.fix else "", "dim"))
        table.add_row(Text(check.status, _STYLES[check.status]), Text(check.name, "bold"), text)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
    statuses = [check.status for check in checks]
    print(f"\n{counted(statuses.count(FAIL), 'failure')}, {counted(statuses.count(WARN), 'warning')}")
