"""cpulaunch watch PID"""

from typing import Annotated, Optional

import typer

from cpulaunch.errors import UserError
from cpulaunch.settings import OPTIONS
from cpulaunch.settings.option import duration


def watch(
    pid: Annotated[int, typer.Argument(help="The job's process, or its wrapper or launcher.", min=1)],
    length: Annotated[
        Optional[str], typer.Option("--for", metavar="TIME", help="Stop after this long, like 30s.")
    ] = None,
    report: Annotated[Optional[str], typer.Option(metavar="FILE", help=OPTIONS["report"].help)] = None,
    watch_interval: Annotated[
        str, typer.Option(metavar="TIME", help="Time between looks at the job.")
    ] = "1s",
    watch_log_every: Annotated[
        str, typer.Option(metavar="TIME", help="Time between lines without a terminal.")
    ] = "10s",
) -> None:
    """Watch a running job from outside, also one that plain python started. Ctrl-C gives the verdict."""
    from cpulaunch.watch.outside import watch_process

    try:
        seconds = None if length is None else duration(length)
    except ValueError as error:
        raise UserError(f"--for: {error}") from None
    watch_process(
        pid,
        seconds,
        None if report is None else OPTIONS["report"].read(report),
        OPTIONS["watch_interval"].read(watch_interval),
        OPTIONS["watch_log_every"].read(watch_log_every),
    )
