"""cpulaunch tune"""

import os
import time
from typing import Annotated, Optional

import typer

from cpulaunch.cli import trial_options as shared
from cpulaunch.cli.invocation import Invocation
from cpulaunch.compare import terminal
from cpulaunch.planner.variables import settings_set_by_variables
from cpulaunch.trials.experiment import Subject, merged
from cpulaunch.tune import output as findings
from cpulaunch.tune.candidates import SEARCHED, allowed_settings, list_choices
from cpulaunch.tune.destination import Destination
from cpulaunch.tune.tuning import Tried, Tuning


def tune(
    ctx: typer.Context,
    budget: Annotated[str, typer.Option(metavar="TIME", help="The time to spend.")] = "5m",
    allow_precision: Annotated[bool, typer.Option("--allow-precision", help="Try bf16 too.")] = False,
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
    writable: shared.Writable = None,
) -> int:
    """Find the fastest settings for a script, confirm them, and save them in cpulaunch.toml."""
    invocation: Invocation = ctx.obj
    shared.check_output(json_file, "--json")
    allowance = shared.read_time(budget, "--budget")
    method = shared.read_method(measure, seconds, warmup, metric, lower_is_better)
    allowed = allowed_settings(only, skip, allow_precision, allow_ranks)
    target, chosen, settings = invocation.required_target(), invocation.chosen(), invocation.settings()
    subject = Subject(target, chosen, method, os.environ, writable or [], invocation.no_python)
    allowed -= {*chosen, *settings_set_by_variables(subject.job.situation)}
    destination = Destination(target, subject.machine, settings.profile, save)
    kept, earlier = destination.divide(allowed)
    subject.build_on(kept)
    subject.announce()

    with terminal.ending_like_ctrl_c() as signals, terminal.progress(settings.quiet) as advance:

        def on_trial(tried: Tried, elapsed: float) -> None:
            text = f"{tried.phase} {findings.name_of(tried.values)}: {terminal.outcome(tried.result)}"
            advance(text, min(1.0, elapsed / allowance), allowance - elapsed)

        tuning = Tuning(
            allowance,
            subject.measure,
            lambda value: subject.method.speed(value),
            lambda traits: list_choices(subject, traits, allowed),
            on_trial,
            earlier,
        )
        tuning.run()
    if not tuning.history:
        return 128 + signals[0]

    command = subject.command_line(tuning.winner)
    console = terminal.result_console(stderr=json_file == shared.STDOUT)
    findings.print_findings(tuning, console)
    if tuning.confirmed:
        console.print(f"Fastest:\n  {command}", soft_wrap=True)
    else:
        console.print(f"The default settings stay: {tuning.reason}.", soft_wrap=True)
    saved = tuning.confirmed and destination.saving
    if saved:
        given = {name: value for name, value in invocation.given.items() if name in (*SEARCHED, "fast")}
        note = f"{findings.gain_text(tuning)}, {time.strftime('%Y-%m-%d')}"
        destination.save(merged(kept, {**given, **tuning.winner}), note)
        console.print(f"Saved in {destination.path}, which a plain cpulaunch now uses.", soft_wrap=True)
    elif earlier and not tuning.confirmed:
        console.print(f"{destination.path} is unchanged, and still sets {findings.name_of(earlier)}.", soft_wrap=True)
    if json_file is not None:
        shared.write_output(json_file, findings.to_json(tuning, command, destination.path if saved else None))
    return 128 + signals[0] if signals else 0
