"""cpulaunch watch PID"""

from typing import Annotated, Optional

import typer

from cpulaunch.errors import UserError, shown
from cpulaunch.settings import OPTIONS, Settings
from cpulaunch.settings.option import duration


def watch(
    pid: Annotated[str, typer.Argument()],
    length: Annotated[
        Optional[str], typer.Option("--for", metavar="TIME", help="Stop after this long, like 30s.")
    ] = None,
    report: Annotated[Optional[str], typer.Option(metavar="FILE", help=OPTIONS["report"].help)] = None,
    watch_interval: Annotated[str, typer.Option(metavar="TIME", help="How often to sample the job.")] = "1s",
    watch_log_every: Annotated[
        str, typer.Option(metavar="TIME", help="Without a terminal, how often to print a status line.")
    ] = "10s",
) -> None:
    """Show why a running job is slow, also one that plain python started. Ctrl-C gives the verdict.

    PID is the job's process, or its wrapper or launcher.
    """
    from cpulaunch.watch.watcher import watch_process

    if not pid.strip().isdecimal() or len(pid) > 18:
        raise UserError(f"{shown(pid)} is not a process id; to start a job, use `cpulaunch --watch SCRIPT`")
    try:
        seconds = None if length is None else duration(length)
    except ValueError as error:
        raise UserError(f"--for: {error}") from None
    given = {"report": report, "watch_interval": watch_interval, "watch_log_every": watch_log_every}
    settings = Settings(**{name: OPTIONS[name].read(text) for name, text in given.items() if text is not None})
    watch_process(int(pid), seconds, settings)
