"""cpulaunch compare"""

import os
from typing import Annotated, Any, Optional

import typer

from cpulaunch.cli import trial_options as shared
from cpulaunch.cli.invocation import Invocation, parse
from cpulaunch.compare import output
from cpulaunch.compare.analysis import MOST_ROUNDS, analyse
from cpulaunch.compare.results import open_results
from cpulaunch.compare.rounds import new_results, run_comparison
from cpulaunch.compare.variants import read_variants
from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.reports.tables import result_console
from cpulaunch.trials.experiment import Experiment


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


def compare(
    ctx: typer.Context,
    variant: Annotated[
        Optional[list[str]],
        typer.Option(metavar="NAME=FLAGS", help="A named variant, like 'half=--threads 14'."),
    ] = None,
    vary: Annotated[
        Optional[list[str]],
        typer.Option(metavar="KEY=A,B", help="An axis of the grid: a setting, or a VARIABLE."),
    ] = None,
    rounds: Annotated[
        Optional[int],
        typer.Option(metavar="N", min=1, max=MOST_ROUNDS, help="Runs of each variant. Default: enough for a 5% gain."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="PERCENT", min=0, max=100, help="Differences within this are equivalent.")
    ] = 3.0,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="A trial that takes longer is hung.")] = "5m",
    seed: Annotated[Optional[int], typer.Option(metavar="N", help="Fix the order of the runs.")] = None,
    results: Annotated[Optional[str], _file("Raw results. Default: in cpulaunch-results/.")] = None,
    resume: Annotated[
        Optional[bool],
        typer.Option("--resume/--fresh", help="Add to this comparison's last results. Default: if unfinished."),
    ] = None,
    json_file: shared.JsonFile = None,
    csv: Annotated[Optional[str], _file("Write CSV; - for stdout.")] = None,
    markdown: Annotated[Optional[str], _file("Write Markdown; - for stdout.")] = None,
    html: Annotated[Optional[str], _file("Write a report with plots.")] = None,
    measure: shared.Measure = "auto",
    seconds: shared.Seconds = "2s",
    warmup: shared.Warmup = 3,
    metric: shared.Metric = None,
    lower_is_better: shared.LowerIsBetter = False,
    separate: shared.Separate = False,
    writable: shared.Writable = None,
    allow_unprotected: shared.AllowUnprotected = False,
) -> int:
    """Measure settings against each other and plain python: `compare --vary threads=14,28 train.py`."""
    invocation: Invocation = ctx.obj
    outputs = [
        ("--json", json_file, output.to_json),
        ("--csv", csv, output.to_csv),
        ("--markdown", markdown, output.to_markdown),
        ("--html", html, output.to_html),
    ]
    files = {"--results": results, **{flag: path for flag, path, _ in outputs}}
    _check_files({flag: path for flag, path in files.items() if path is not None})
    method = shared.read_method(measure, seconds, warmup, metric, lower_is_better)
    patience = shared.read_time(timeout, "--timeout")
    variants = read_variants(variant or [], vary or [], _read_flags)
    target = invocation.required_target()
    experiment = Experiment(
        target, invocation.chosen(), method, os.environ, writable or [], invocation.no_python, allow_unprotected
    )
    path, stored = open_results(new_results(experiment, variants, rounds, seed), results, resume)
    if separate:
        experiment.runner.separate = "--separate asks for them"
    signals = run_comparison(experiment, variants, stored, path, rounds, patience, invocation.settings().quiet)

    report = analyse(stored, tolerance / 100)
    for _, destination, render in outputs:
        if destination is not None:
            shared.write_output(destination, render(report))
    if shared.STDOUT not in files.values():
        output.print_report(report, result_console())
    say(f"raw results are in {path}")
    return 128 + signals[0] if signals else 0 if report.baseline else 1


def _check_files(files: dict[str, str]) -> None:
    if files.get("--results") == shared.STDOUT:
        raise UserError("--results is rewritten after every run; name a file, or use --json -")
    for flag, path in files.items():
        shared.check_output(path, flag)
        sharing = [other for other in files if os.path.abspath(files[other]) == os.path.abspath(path)]
        if len(sharing) > 1:
            raise UserError(f"{' and '.join(sharing)} both write to {shown(path)}; give each its own file")


def _read_flags(argv: list[str]) -> dict[str, Any]:
    invocation, _ = parse(argv, {})
    if invocation.words:
        raise UserError(f"--variant: {shown(invocation.words[0])} is not a flag; write it like 'small=--threads 4'")
    return invocation.given
