"""A planned launch, ready to start."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from cpulaunch._hook.safety import MAIN_PID
from cpulaunch.launch import exports
from cpulaunch.launch.hooks import hook_variable, hook_variables
from cpulaunch.launch.target import choose_python, command_for
from cpulaunch.model import Note, Plan, RankPlan, Situation, Target
from cpulaunch.planner.build import make_plan
from cpulaunch.planner.variables import settings_set_by_variables
from cpulaunch.probe.survey import survey
from cpulaunch.profile.lookup import find_profile
from cpulaunch.settings import Settings


@dataclass(frozen=True)
class Job:
    settings: Settings  # with the profile's values
    target: Target | None  # None for a plan without a script
    environ: Mapping[str, str]  # the user's, without our own earlier exports
    situation: Situation
    plan: Plan
    python: str = sys.executable  # the script's
    profile: str | None = None  # a label for the profile in use
    extra_env: Mapping[str, str] = field(default_factory=dict)  # for every rank, on every node

    def with_env(self, variables: Mapping[str, str]) -> Job:
        return replace(self, extra_env={**self.extra_env, **variables})

    def with_hook(self, feature: str, config: object) -> Job:
        return self.with_env(hook_variable(feature, config))

    def with_notes(self, notes: Iterable[Note]) -> Job:
        return replace(self, plan=replace(self.plan, notes=(*self.plan.notes, *notes)))

    def changes(self, rank: RankPlan, overrides: Mapping[str, str] | None = None) -> dict[str, str | None]:
        """What to set, or with None to unset, in `environ` for this rank."""
        changes: dict[str, str | None] = dict.fromkeys(rank.unset)
        if MAIN_PID in self.environ:  # started from within another job's script
            changes[MAIN_PID] = None
        changes.update(rank.env)
        changes.update(hook_variables(rank.hooks, {**self.environ, **rank.env}))
        changes.update({**self.extra_env, **(overrides or {})})
        return {**changes, exports.MARK: exports.mark(self.environ, changes)}

    def environment(self, rank: RankPlan, overrides: Mapping[str, str] | None = None) -> dict[str, str]:
        """The whole environment of this rank."""
        merged = {**self.environ, **self.changes(rank, overrides)}
        return {name: value for name, value in merged.items() if value is not None}


def prepare(
    settings: Settings,
    target: Target | None,
    environ: Mapping[str, str],
    *,
    sysroot: str | None = None,
    profile_below: Collection[str] | None = None,
) -> Job:
    """Look at the machine and plan. Starts nothing.

    A profile is used only with `profile_below`, which names the settings that win over it.
    """
    environ = exports.without_exports(environ)
    python = choose_python(settings.python, environ)
    situation = survey(settings, python, environ, sysroot)
    label = None
    if profile_below is not None and target is not None:
        found = find_profile(target, situation.machine, situation.grant, settings.profile)
        if found:
            values, label = found
            taken = {*profile_below, *settings_set_by_variables(situation)}
            kept = {name: value for name, value in values.items() if name not in taken}
            if "env" in values:
                theirs = Settings(env=values["env"]).env  # type: ignore[arg-type]
                kept["env"] = (*(pair for pair in theirs if pair[0] not in environ), *settings.env)
            settings = replace(settings, **kept)  # type: ignore[arg-type]
            python = choose_python(settings.python, environ)
            situation = survey(settings, python, environ, sysroot)
    plan = make_plan(situation, settings, command_for(target, python))
    return Job(settings, target, environ, situation, plan, python, label)
