"""Runs the variants in shuffled rounds, saving after every run."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import os
import random
import shlex
import time
from collections.abc import Callable, Iterator, Sequence

from cpulaunch.compare.results import Entrant, Results, Run, load_results
from cpulaunch.compare.variants import Variant
from cpulaunch.errors import UserError
from cpulaunch.trials.experiment import Subject
from cpulaunch.trials.measurement import HUNG, OK, Observation
from cpulaunch.trials.statistics import rounds_needed

RESULTS_FOLDER = "cpulaunch-results"
FAILURES_ALLOWED = 2


def _entrants(subject: Subject, variants: Sequence[Variant]) -> list[Entrant]:
    entrants = []
    first_with: dict[str, str] = {}
    for name, values in variants:
        entrant = Entrant(name, subject.command_line(values))
        if values is not None:
            try:
                first = first_with.setdefault(subject.fingerprint(values), name)
                ranks = len(subject.plan(values).plan.ranks)
                entrant = dataclasses.replace(entrant, ranks=ranks, same_as=None if first == name else first)
            except UserError as error:
                entrant = dataclasses.replace(entrant, refusal=str(error))
        entrants.append(entrant)
    return entrants


def new_results(subject: Subject, variants: Sequence[Variant], rounds: int | None, seed: int | None) -> Results:
    entrants = _entrants(subject, variants)
    script = subject.target.name
    edited = os.stat(script).st_mtime_ns if os.path.isfile(script) else None
    identity = [
        subject.machine,
        subject.job.python,
        edited,
        dataclasses.astuple(subject.method),
        *map(dataclasses.astuple, entrants),
    ]
    return Results(
        experiment=hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:10],
        target=shlex.join(subject.target.words),
        machine=subject.machine,
        started=time.strftime("%Y-%m-%d %H:%M:%S %z"),
        method=subject.method,
        rounds=rounds or rounds_needed(len(list(_runnable(entrants))) - 1),
        seed=random.randrange(1 << 30) if seed is None else seed,
        entrants=entrants,
    )


def open_results(fresh: Results, path: str | None, resume: bool | None) -> tuple[str, Results]:
    """Where to save, and the results to add to: an unfinished run of the same comparison is taken up."""
    if path is not None:
        if not os.path.isfile(path) or not os.path.getsize(path):
            return path, fresh
        saved = load_results(path)
        if saved.experiment != fresh.experiment or resume is False:
            raise UserError(
                f"{path!r} holds results of another comparison, script or machine; name a new --results file"
            )
        return path, saved
    names = (f"{RESULTS_FOLDER}/{fresh.experiment}-{number}.json" for number in itertools.count(1))
    latest, free = None, next(names)
    while os.path.exists(free):
        latest, free = free, next(names)
    if latest is not None and resume is not False:
        saved = load_results(latest)
        if resume or not saved.finished:
            return latest, saved
    if resume:
        raise UserError(f"--resume: {RESULTS_FOLDER}/ has no runs of this comparison and script; leave it out to start")
    return free, fresh


def _runnable(entrants: Sequence[Entrant]) -> Iterator[str]:
    return (entrant.name for entrant in entrants if not entrant.same_as and not entrant.refusal)


def _is_given_up(runs: list[Run]) -> bool:
    failed = [run.result.status for run in runs if run.result.status != OK]
    return len(failed) > len(runs) / 2 and (len(failed) >= FAILURES_ALLOWED or HUNG in failed)


def pending_runs(results: Results) -> list[tuple[int, str]]:
    """Round and variant of each run to come. Every round has its own order, the same after a resume."""
    done = {(run.round, run.variant) for run in results.runs}
    names = list(_runnable(results.entrants))
    alive = {name for name in names if not _is_given_up(results.runs_of(name))}
    order = (
        (number, name)
        for number in range(results.rounds)
        for name in random.Random(f"{results.seed}/{number}").sample(names, len(names))
    )
    return [(number, name) for number, name in order if name in alive and (number, name) not in done]


def run_rounds(results: Results, measure: Callable[[str], Observation], after_run: Callable[[Run, int], None]) -> None:
    """`after_run` gets each run, and how many are left."""
    pending = pending_runs(results)
    results.finished = not pending
    while pending:
        number, name = pending.pop(0)
        run = Run(number, name, measure(name))
        results.runs.append(run)
        if run.result.status != OK:
            pending = pending_runs(results)
        results.finished = not pending
        after_run(run, len(pending))
