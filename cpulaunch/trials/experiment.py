"""One script on this machine, ready to be tried under many settings."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.launch.target import command_for
from cpulaunch.model import Target
from cpulaunch.profile.lookup import machine_kind, profile_path
from cpulaunch.settings import OPTIONS, Settings, Walltime, Watching, to_flags
from cpulaunch.trials.measurement import REFUSED, Method, Observation
from cpulaunch.trials.protection import choose_protection
from cpulaunch.trials.redaction import Secrets
from cpulaunch.trials.trial import Command
from cpulaunch.trials.turns import Runner

Values = Mapping[str, Any]

# These would write logs and reports, submit jobs, or hide a crash.
NOT_IN_TRIALS = frozenset(
    {field.name for area in (Walltime, Watching) for field in dataclasses.fields(area)} - {"force_threads"}
    | {"log_dir", "max_restarts", "profile", "quiet"}
)


def merged(base: Values, changes: Values) -> dict[str, Any]:
    values = {**base, **changes}
    if "env" in values:
        values["env"] = tuple(dict((*base.get("env", ()), *changes.get("env", ()))).items())
    return values


class Experiment:
    """`base` holds the settings that every launch shares. `None` for settings stands for plain python."""

    def __init__(
        self,
        target: Target,
        base: Values,
        method: Method,
        environ: Mapping[str, str],
        writable: Sequence[str] = (),
        no_python: bool = False,
        accepts_risk: bool = False,
    ) -> None:
        if target.name == "-" or (target.kind == "script" and not _can_be_read_again(target.name)):
            raise UserError("trials read the script many times, which a pipe does not allow; name a file")
        self.target = target
        self.repeatable = False  # Whether launches get a seed, and log their samples.
        self.base = {name: value for name, value in base.items() if name not in NOT_IN_TRIALS}
        self._target_argv = (*(["--no-python"] if no_python else []), *target.words)
        variables = {option.variable for option in OPTIONS.values()}
        self._environ = {name: value for name, value in environ.items() if name not in variables}
        self.job = self.plan({})
        self.machine = machine_kind(self.job.situation.machine, self.job.situation.grant)
        grant = self.job.situation.grant
        protection = choose_protection(writable, target.words, {**environ, **dict(self.job.settings.env)}, accepts_risk)
        self.runner = Runner(method, protection, memory_limits=grant.memory_limits)
        if grant.cpu_quota is not None and grant.cpu_quota < len(grant.cpus):
            self.runner.separate = "under a CPU quota, one variant would use up the next one's time"

    def build_on(self, values: Values) -> None:
        """Add shared settings, which yield to those that are there."""
        self.base = {name: value for name, value in merged(values, self.base).items() if name not in NOT_IN_TRIALS}
        self.job = self.plan({})

    def announce(self) -> None:
        """Says which protection holds and how variants are run."""
        say(self.runner.protection.notice)
        if self.runner.separate:
            say(f"separate runs, which are less precise than turns: {self.runner.separate}")

    def settings(self, values: Values) -> Settings:
        kept = {name: value for name, value in merged(self.base, values).items() if name not in NOT_IN_TRIALS}
        return Settings(**kept)

    def plan(self, values: Values) -> Job:
        job = prepare(self.settings(values), self.target, self._environ)
        batch = job.situation.batch
        several_hosts = bool(job.settings.ddp and batch and len(batch.hosts) > 1 and not job.settings.nnodes)
        if job.settings.spans_nodes or several_hosts or job.plan.mode == "outer":
            raise UserError(
                "trials run on one node; start this once, with --nnodes 1, and its result serves all like it"
            )
        return job

    def fingerprint(self, values: Values) -> str:
        """Equal for settings that come to the same launch on this machine."""
        job = self.plan(values)
        ranks = [(rank.to_json(), rank.hooks) for rank in job.plan.ranks]
        return json.dumps([ranks, job.settings.env], sort_keys=True, default=str)

    def command_line(self, values: Values | None) -> str:
        """For the user to paste."""
        if values is None:
            variables = [f"{name}={shlex.quote(value)}" for name, value in self.base.get("env", ())]
            return " ".join([*variables, shlex.join(command_for(self.target, self.base.get("python", "python")))])
        alone = ["--profile=none"] if profile_path(self.target, None) else []
        return shlex.join(["cpulaunch", *alone, *to_flags(merged(self.base, values)), *self._target_argv])

    def secrets(self, *variants: Values | None) -> Secrets:
        variables = (pair for values in (self.base, *variants) for pair in (values or {}).get("env", ()))
        return Secrets(variables, self.target.words)

    def _command(self, values: Values | None) -> Command:
        if values is None:
            environ = {**self.job.environ, **dict(self.job.settings.env)}
            return Command(command_for(self.target, self.job.python), environ)
        job = self.plan(values)
        flags = dataclasses.replace(job.settings, python=job.python, quiet=True).flags()
        argv = (sys.executable, "-m", "cpulaunch", *flags, *self._target_argv)
        return Command(argv, job.environ, len(job.plan.ranks), plain=False, repeatable=self.repeatable)

    def measure(self, variants: Mapping[str, Values | None], timeout: float) -> Iterator[tuple[str, Observation]]:
        """One fresh launch of each, in turns where those give true ratios."""
        commands = {}
        for name, values in variants.items():
            try:
                commands[name] = self._command(values)
            except UserError as error:
                yield name, Observation(REFUSED, detail=str(error))
        yield from self.runner.run(commands, timeout)


def _can_be_read_again(path: str) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)
