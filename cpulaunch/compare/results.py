"""The raw results of a comparison, as saved after every run. Statistics are computed on reading."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

from cpulaunch.errors import UserError
from cpulaunch.files import read_text, write_atomically
from cpulaunch.trials.measurement import OK, Method, Observation

FORMAT = "cpulaunch-results"
VERSION = 1
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Entrant:
    name: str
    command: str
    ranks: int = 1
    same_as: str | None = None  # An earlier entrant with the same plan, whose runs stand for both.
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
    entrants: list[Entrant]
    runs: list[Run] = field(default_factory=list)
    finished: bool = False

    def runs_of(self, name: str) -> list[Run]:
        return [run for run in self.runs if run.variant == name]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}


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
        stored["entrants"] = [Entrant(**entrant) for entrant in stored["entrants"]]
        stored["runs"] = [_run(run) for run in stored["runs"]]
        return Results(**stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{path!r} holds no results of cpulaunch compare; name another --results file") from None
