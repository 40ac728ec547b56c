"""Runs the variants in shuffled rounds, saving after every run."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import random
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from cpulaunch.compare.analysis import analyse
from cpulaunch.compare.results import Launch, Results, Run, save_results
from cpulaunch.compare.variants import Variant
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.trials.experiment import Experiment
from cpulaunch.trials.measurement import HUNG, OK, Observation
from cpulaunch.trials.progress import ending_like_ctrl_c, progress
from cpulaunch.trials.statistics import default_rounds

FAILURES_ALLOWED = 2
EXTENDED_SECONDS = 115  # A noisy comparison gets more rounds for as long as it stays within two minutes.

Measure = Callable[[list[str]], Iterable[tuple[str, Observation]]]  # Runs the named variants once each.


def _launches(experiment: Experiment, variants: Sequence[Variant]) -> list[Launch]:
    launches = []
    first_with: dict[str, str] = {}
    for name, values in variants:
        launch = Launch(name, experiment.command_line(values))
        if values is not None:
            try:
                first = first_with.setdefault(experiment.fingerprint(values), name)
                ranks = len(experiment.plan(values).plan.ranks)
                launch = dataclasses.replace(launch, ranks=ranks, same_as=None if first == name else first)
            except UserError as error:
                launch = dataclasses.replace(launch, refusal=str(error))
        launches.append(launch)
    return launches


def usual_rounds(launches: Sequence[Launch], experiment: Experiment) -> int:
    return default_rounds(len(list(_runnable(launches))) - 1, turns=not experiment.runner.separate)


def new_results(experiment: Experiment, variants: Sequence[Variant], rounds: int | None, seed: int | None) -> Results:
    launches = _launches(experiment, variants)
    script = experiment.target.name
    edited = os.stat(script).st_mtime_ns if os.path.isfile(script) else None
    identity = [
        experiment.machine,
        experiment.job.python,
        edited,
        dataclasses.astuple(experiment.runner.method),
        *map(dataclasses.astuple, launches),
    ]
    return Results(
        experiment=hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:10],
        target=shlex.join(experiment.target.words),
        machine=experiment.machine,
        started=time.strftime("%Y-%m-%d %H:%M:%S %z"),
        method=experiment.runner.method,
        rounds=rounds or usual_rounds(launches, experiment),
        seed=random.randrange(1 << 30) if seed is None else seed,
        launches=launches,
    )


def _runnable(launches: Sequence[Launch]) -> Iterator[str]:
    return (launch.name for launch in launches if not launch.same_as and not launch.refusal)


def _is_given_up(runs: list[Run]) -> bool:
    failed = [run.result.status for run in runs if run.result.status != OK]
    return len(failed) > len(runs) / 2 and (len(failed) >= FAILURES_ALLOWED or HUNG in failed)


def pending_runs(results: Results) -> list[tuple[int, str]]:
    """Round and variant of each run to come. Every round has its own order, the same after a resume."""
    done = {(run.round, run.variant) for run in results.runs}
    names = list(_runnable(results.launches))
    alive = {name for name in names if not _is_given_up(results.runs_of(name))}
    order = (
        (number, name)
        for number in range(results.rounds)
        for name in random.Random(f"{results.seed}/{number}").sample(names, len(names))
    )
    return [(number, name) for number, name in order if name in alive and (number, name) not in done]


def run_rounds(results: Results, measure: Measure, after_run: Callable[[Run, int], None]) -> None:
    """`after_run` gets each run and how many are left. It may change the number of rounds."""
    while pending := pending_runs(results):
        number = pending[0][0]
        names = [name for other, name in pending if other == number]
        # The rest of a round that was interrupted cannot take turns with the runs that it will be paired with.
        resumed = any(run.round == number for run in results.runs)
        for name, result in measure(names[:1] if resumed else names):
            results.runs.append(Run(number, name, result))
            left = len(pending_runs(results))
            results.finished = not left
            after_run(results.runs[-1], left)
    results.finished = True


def add_round_if_noisy(results: Results, round_seconds: float) -> int:
    """Returns how many runs that adds. Only the noise decides: stopping at a verdict would favour false ones."""
    if (results.rounds + 1) * round_seconds < EXTENDED_SECONDS and analyse(results).rounds_wanted > results.rounds:
        results.rounds, results.finished = results.rounds + 1, False
    return len(pending_runs(results))


def run_comparison(
    experiment: Experiment,
    variants: Sequence[Variant],
    results: Results,
    path: str,
    rounds: int | None,
    timeout: float,
    quiet: bool,
) -> list[int]:
    """Adds what is missing to `results`. Returns the signals that interrupted it."""
    secrets, runner = experiment.secrets(*(values for _, values in variants)), experiment.runner
    settings = {secrets.hide(name): values for name, values in variants}
    results.hide(secrets)
    results.rounds, runner.method = rounds or results.rounds, results.method
    left = len(pending_runs(results))
    results.finished = not left
    if left:
        experiment.announce()
    save_results(path, results)
    for launch in () if quiet else results.launches:
        if launch.same_as:
            say(f"{launch.name} is the same plan here as {launch.same_as}, and shares its runs")
    if results.runs and not quiet:
        say(f"resuming {path}: {counted(len(results.runs), 'run')} done, {left} to go")
    began, earlier = time.monotonic(), len(results.runs)
    pace = 0.0  # Seconds for each run.

    def measure(names: list[str]) -> Iterator[tuple[str, Observation]]:
        nonlocal pace
        for number, found in enumerate(experiment.measure({name: settings[name] for name in names}, timeout)):
            if not (rounds or earlier):  # Separate runs need more.
                results.rounds = max(results.rounds, usual_rounds(results.launches, experiment))
            done = len(results.runs) - earlier + (len(names) - number if found[1].took_turns else 1)
            results.method, pace = runner.method, (time.monotonic() - began) / done
            yield found

    with ending_like_ctrl_c() as signals, progress(quiet) as advance:

        def after_run(run: Run, left: int) -> None:
            if not (left or rounds or earlier):
                left = add_round_if_noisy(results, (time.monotonic() - began) / results.rounds)
            save_results(path, results)
            text = f"round {run.round + 1}/{results.rounds}, {run.variant}: {run.result.summary}"
            advance(text, len(results.runs) / (len(results.runs) + left), left * pace)

        run_rounds(results, measure, after_run)
    save_results(path, results)
    return signals
