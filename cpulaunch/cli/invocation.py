"""A command line, taken apart."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.launch.target import resolve_target
from cpulaunch.model import Note, Target
from cpulaunch.settings import Settings, from_variables


@dataclass(frozen=True)
class Invocation:
    given: dict[str, Any] = field(default_factory=dict)  # settings from flags, by field name
    words: tuple[str, ...] = ()  # the target and its arguments; a module starts with -m
    no_python: bool = False
    notes: tuple[Note, ...] = ()  # about flags of other launchers

    @property
    def target(self) -> Target | None:
        """Raises UserError when it does not exist."""
        return resolve_target(self.words, os.environ, self.no_python) if self.words else None

    def required_target(self) -> Target:
        target = self.target
        if target is None:
            raise UserError("no script to run; name one after the options, like train.py or -m module")
        return target

    def chosen(self) -> dict[str, Any]:
        """Flags over CPULAUNCH_* variables."""
        return {**from_variables(os.environ), **self.given}

    def settings(self) -> Settings:
        """Without the profile."""
        return Settings(**self.chosen())

    def job(self, target: Target | None, sysroot: str | None = None) -> Job:
        """With the profile."""
        job = prepare(self.settings(), target, os.environ, sysroot=sysroot, profile_below=self.chosen())
        return job.with_notes(self.notes)
