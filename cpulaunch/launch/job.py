"""A planned launch, ready to start."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cpulaunch._hook.core.safety import MAIN_PID
from cpulaunch.launch import containers, exports
from cpulaunch.launch.hooks import hook_variable, hook_variables, route_variables
from cpulaunch.launch.target import choose_python, command_for
from cpulaunch.libraries import LIBRARIES
from cpulaunch.model import Note, Plan, RankPlan, Runtime, Situation, Target
from cpulaunch.planner.build import make_plan
from cpulaunch.planner.variables import settings_set_by_variables
from cpulaunch.probe.hardware import read_hardware
from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import read_runtime
from cpulaunch.profile.lookup import find_profile
from cpulaunch.schedulers.allocation import read_batch
from cpulaunch.schedulers.launchers import read_outer_rank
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

    def replanned(self, situation: Situation | None = None, **settings: Any) -> Job:
        """With those settings changed, and nothing probed again. They cannot be the Python or a library to preload."""
        situation, changed = situation or self.situation, replace(self.settings, **settings)
        plan = make_plan(situation, changed, command_for(self.target, self.python))
        return replace(self, settings=changed, situation=situation, environ=situation.environ, plan=plan)

    def changes(self, rank: RankPlan, overrides: Mapping[str, str] | None = None) -> dict[str, str | None]:
        """What to set, or with None to unset, in `environ` for this rank."""
        changes: dict[str, str | None] = dict.fromkeys(rank.unset)
        if MAIN_PID in self.environ:  # started from within another job's script
            changes[MAIN_PID] = None
        changes.update(rank.env)
        planned = {**self.environ, **rank.env}
        changes.update(hook_variables(rank.hooks, planned))
        changes.update(route_variables(rank.command, self.python, self.situation.runtime, planned))
        changes.update({**self.extra_env, **(overrides or {})})
        changes.update(containers.container_variables(rank.command, self.environ, changes))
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
    """Probes once, and plans. Starts nothing.

    A profile is used only with `profile_below`, which names the settings that win over it.
    """
    environ = exports.without_exports(environ)
    root = Root()
    if sysroot is not None:
        from cpulaunch.probe.capture import open_root

        root = open_root(sysroot)
    machine, grant = read_hardware(root, sysroot is not None)
    found, notes = None, list[Note]()
    if profile_below is not None and target is not None:
        found = find_profile(target, machine, grant, settings.profile, notes)
    saved, label = found or ({}, None)
    saved = {name: value for name, value in saved.items() if name not in (profile_below or ()) or name == "env"}
    situation = Situation(machine, grant, Runtime(), environ)
    if sysroot is None:
        asked = replace(settings, **saved)
        batch = read_batch(environ, asked.whole_node, asked.scheduler)
        situation = situation._replace(batch=batch, outer=read_outer_rank(environ))
    settings = _with_profile(settings, saved, situation)
    python = choose_python(settings.python, environ)
    wanted = [name for name in LIBRARIES if name in (settings.allocator, settings.omp)]
    runtime = read_runtime(root, python, environ, wanted)
    if sysroot is not None:
        runtime = runtime._replace(network_tmp=None, local_tmp=None)
    command = command_for(target, python)
    if containers.starts_container(command):
        settings, runtime = containers.for_image(settings, runtime, notes)
    situation = situation._replace(runtime=runtime)
    plan = make_plan(situation, settings, command)
    return Job(settings, target, environ, situation, plan, python, label).with_notes(notes)


def _with_profile(settings: Settings, saved: Mapping[str, Any], situation: Situation) -> Settings:
    """The user's own variables win over a profile."""
    taken = settings_set_by_variables(situation)
    kept = {name: value for name, value in saved.items() if name not in taken}
    if "env" in saved:
        kept["env"] = (*(pair for pair in saved["env"] if pair[0] not in situation.environ), *settings.env)
    return replace(settings, **kept)
