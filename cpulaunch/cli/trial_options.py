"""The options that `compare` and `tune` share."""

import os
from typing import Annotated, Optional

import typer

from cpulaunch.compare.results import save_file
from cpulaunch.errors import UserError
from cpulaunch.settings.option import choice, duration
from cpulaunch.trials.measurement import MEASURES, Method, compile_metric
from cpulaunch.trials.protection import RISK_FLAG

_PANEL = "Measuring"
STDOUT = "-"

Seconds = Annotated[
    str,
    typer.Option(metavar="TIME", help="How long each trial is timed, after warm-up.", rich_help_panel=_PANEL),
]
Warmup = Annotated[
    int, typer.Option(metavar="N", min=1, max=10**6, help="Steps to drop at least.", rich_help_panel=_PANEL)
]
Measure = Annotated[
    str,
    typer.Option(
        metavar="WHAT", help="auto, steps (optimizer), backward, batches (loader) or wall.", rich_help_panel=_PANEL
    ),
]
Metric = Annotated[
    Optional[str],
    typer.Option(metavar="REGEX", help="Read the speed from the output; one group holds it.", rich_help_panel=_PANEL),
]
LowerIsBetter = Annotated[
    bool, typer.Option("--lower-is-better", help="The metric is a time, not a rate.", rich_help_panel=_PANEL)
]
Separate = Annotated[
    bool, typer.Option("--separate", help="Run variants one after another, not in turns.", rich_help_panel=_PANEL)
]
Writable = Annotated[
    Optional[list[str]],
    typer.Option(metavar="PATH", help="Keep real downloads here. Never an output folder.", rich_help_panel=_PANEL),
]
AllowUnprotected = Annotated[
    bool, typer.Option(RISK_FLAG, help="Run also where the kernel cannot protect your files.", rich_help_panel=_PANEL)
]
JsonFile = Annotated[Optional[str], typer.Option("--json", metavar="FILE", help="Write JSON; - for stdout.")]


def read_time(text: str, flag: str) -> float:
    try:
        seconds = duration(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
    if not seconds:
        raise UserError(f"{flag} is zero; give a time like 30s or 5m")
    return seconds


def read_method(measure: str, seconds: str, warmup: int, metric: Optional[str], lower_is_better: bool) -> Method:
    try:
        measure = choice(*MEASURES)(measure)
    except ValueError as error:
        raise UserError(f"--measure: {error}") from None
    if metric is not None:
        compile_metric(metric)
        if measure != "auto":
            raise UserError(f"--metric and --measure {measure} exclude each other; keep one")
    elif lower_is_better:
        raise UserError("--lower-is-better describes a metric; add --metric REGEX")
    return Method(
        measure if metric is None else "metric",
        read_time(seconds, "--seconds"),
        warmup,
        metric,
        lower_is_better,
    )


def check_output(path: Optional[str], flag: str) -> None:
    """Before the first trial, not after the last."""
    if path is None or path == STDOUT:
        return
    if path.lower().endswith((".py", ".sh")):
        raise UserError(f"{flag} needs a file name, and would overwrite {path!r}; give one, or - for stdout")
    nearest = os.path.abspath(path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    exists = nearest == os.path.abspath(path)
    if os.path.isdir(nearest) == exists or not os.access(nearest, os.W_OK):
        raise UserError(f"{flag}: cannot write a file at {path!r}; name another place")


def write_output(path: str, text: str) -> None:
    if path == STDOUT:
        print(text, end="")
    else:
        save_file(path, text)
