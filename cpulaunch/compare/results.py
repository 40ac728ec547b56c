"""The raw results of a comparison, as saved after every run. Statistics are computed on reading."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

from cpulaunch.errors import UserError
from cpulaunch.files import read_text, write_atomically
from cpulaunch.trials.measurement import OK, Method, Observation
from cpulaunch.trials.redaction import Secrets

FORMAT = "cpulaunch-results"
VERSION = 1
MAX_BYTES = 64 << 20
RESULTS_FOLDER = "cpulaunch-results"
_LAUNCHES_KEY = "entrants"


@dataclass(frozen=True)
class Launch:
    """How a variant is started on this machine."""

    name: str
    command: str
    ranks: int = 1
    same_as: str | None = None  # An earlier variant with the same plan, whose runs stand for both.
    refusal: str | None = None  # Why it cannot be planned here.


@dataclass(frozen=True)
class Run:
    round: int
    variant: str
    result: Observation


@dataclass
class Results:
    experiment: str  # A digest of all that must be equal for runs to be pooled.
    target: str
    machine: str
    started: str
    method: Method
    rounds: int
    seed: int
    launches: list[Launch]
    runs: list[Run] = field(default_factory=list)
    finished: bool = False

    def runs_of(self, name: str) -> list[Run]:
        return [run for run in self.runs if run.variant == name]

    def hide(self, secrets: Secrets) -> None:
        """Also in the runs of a file that was written with them."""
        self.target = secrets.hide(self.target)
        self.launches = [Launch(**secrets.hide(dataclasses.asdict(launch))) for launch in self.launches]
        self.runs = [_run(secrets.hide(dataclasses.asdict(run))) for run in self.runs]

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {"format": FORMAT, "version": VERSION, _LAUNCHES_KEY: fields.pop("launches"), **fields}


def save_file(path: str, text: str) -> None:
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        write_atomically(path, text)
    except OSError as error:
        raise UserError(f"cannot write {path!r}: {error.strerror}; name another place") from None


def save_results(path: str, results: Results) -> None:
    save_file(path, json.dumps(results.to_json(), allow_nan=False) + "\n")


def _run(stored: dict[str, Any]) -> Run:
    result = Observation(**{**stored["result"], "losses": tuple(stored["result"]["losses"])})
    if result.status == OK and not 0 < (result.value or 0) < math.inf:
        raise ValueError(result.value)
    return Run(int(stored["round"]), str(stored["variant"]), result)


def load_results(path: str) -> Results:
    try:
        stored = json.loads(read_text(path, "results file", MAX_BYTES))
        if stored.pop("format") != FORMAT:
            raise ValueError(FORMAT)
        if stored.pop("version") != VERSION:
            raise UserError(f"{path!r} is from another version of cpulaunch; upgrade, or name a new --results file")
        stored["method"] = Method(**stored["method"])
        stored["launches"] = [Launch(**launch) for launch in stored.pop(_LAUNCHES_KEY)]
        stored["runs"] = [_run(run) for run in stored["runs"]]
        return Results(**stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{path!r} holds no results of cpulaunch compare; name another --results file") from None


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
