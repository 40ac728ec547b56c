"""cpulaunch tune"""

import os
import time
from typing import Annotated, Optional

import typer

from cpulaunch.cli import trial_options as shared
from cpulaunch.cli.invocation import Invocation
from cpulaunch.planner.variables import settings_set_by_variables
from cpulaunch.reports.tables import result_console
from cpulaunch.trials.experiment import Experiment, merged
from cpulaunch.tune import output
from cpulaunch.tune.candidates import FAST_PARTS, SEARCHED, SearchSpace, allowed_settings
from cpulaunch.tune.fidelity import LOADING
from cpulaunch.tune.tuning import Destination, run_search


def tune(
    ctx: typer.Context,
    budget: Annotated[str, typer.Option(metavar="TIME", help="The time to spend.")] = "5m",
    allow_precision: Annotated[
        bool, typer.Option("--allow-precision", help="Try --bf16, --int16 and --flush-denormals too.")
    ] = False,
    allow_ranks: Annotated[
        bool, typer.Option("--allow-ranks", help="Try DDP ranks too, which changes the global batch size.")
    ] = False,
    only: Annotated[Optional[str], typer.Option(metavar="LIST", help="Search only these, like threads,omp.")] = None,
    skip: Annotated[str, typer.Option(metavar="LIST", help="Leave these alone, like compile,workers.")] = "",
    save: Annotated[bool, typer.Option("--save/--no-save", help="Write the winner to cpulaunch.toml.")] = True,
    json_file: shared.JsonFile = None,
    measure: shared.Measure = "auto",
    seconds: shared.Seconds = "2s",
    warmup: shared.Warmup = 3,
    metric: shared.Metric = None,
    lower_is_better: shared.LowerIsBetter = False,
    separate: shared.Separate = False,
    writable: shared.Writable = None,
    allow_unprotected: shared.AllowUnprotected = False,
) -> int:
    """Find the fastest settings for a script, confirm them, and save them in cpulaunch.toml."""
    invocation: Invocation = ctx.obj
    shared.check_output(json_file, "--json")
    allowance = shared.read_time(budget, "--budget")
    method = shared.read_method(measure, seconds, warmup, metric, lower_is_better)
    allowed = allowed_settings(only, skip, allow_precision, allow_ranks)
    target, chosen, settings = invocation.required_target(), invocation.chosen(), invocation.settings()
    experiment = Experiment(target, chosen, method, os.environ, writable or [], invocation.no_python, allow_unprotected)
    if separate:
        experiment.runner.separate = "--separate asks for them"
    allowed -= {
        *chosen,
        *settings_set_by_variables(experiment.job.situation),
        *(FAST_PARTS if chosen.get("fast") else ()),
    }
    destination = Destination(target, experiment.machine, settings.profile, save)
    kept, earlier = destination.divide(allowed)
    experiment.build_on(kept)
    space = SearchSpace(experiment, allowed, earlier)
    search, signals = run_search(experiment, space, allowance, settings.quiet)
    if not search.history:
        return 128 + signals[0]

    winner = space.spelled(search.winner)
    command = experiment.secrets().hide(experiment.command_line(winner))
    console = result_console(stderr=json_file == shared.STDOUT)
    output.print_findings(search, space.spelled, console)
    lines = [f"Fastest:\n  {command}" if search.confirmed else f"The default settings stay: {search.reason}."]
    saved = destination.path if search.confirmed and destination.saving else None
    if saved:
        given = {name: value for name, value in invocation.given.items() if name in SEARCHED}
        unchecked = {name: given.pop(name) for name in LOADING if name in given}
        destination.save(merged(kept, {**given, **winner}), f"{output.gain_text(search)}, {time.strftime('%Y-%m-%d')}")
        lines.append(f"Saved in {saved}, which a plain cpulaunch now uses.")
        if unchecked:
            lines.append(f"Not saved, as no trial went without it to compare the samples: {output.name_of(unchecked)}.")
    elif earlier and not search.confirmed:
        lines.append(f"{destination.path} is unchanged, and still sets {output.name_of(earlier)}.")
    console.print("\n".join(lines), soft_wrap=True)
    if json_file is not None:
        shared.write_output(json_file, output.to_json(search, space.spelled, command, saved))
    return 128 + signals[0] if signals else 0
