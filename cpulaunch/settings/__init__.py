"""What the user asked for. Settings are saved and sent to other nodes; Plans never are."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from cpulaunch.settings.accelerations import Accelerations
from cpulaunch.settings.nodes import Nodes
from cpulaunch.settings.option import Option
from cpulaunch.settings.placement import General, Placement
from cpulaunch.settings.ranks import Ranks
from cpulaunch.settings.walltime import Walltime
from cpulaunch.settings.watching import Watching

AREAS = (Placement, Ranks, Nodes, Accelerations, Watching, Walltime, General)


@dataclasses.dataclass(frozen=True)
class Settings(General, Walltime, Watching, Accelerations, Nodes, Ranks, Placement):
    def changed(self) -> dict[str, Any]:
        """The values that differ from the defaults, by field name."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value != OPTIONS[name].default}

    def flags(self) -> list[str]:
        """The command-line flags that give these settings."""
        return to_flags(self.changed())


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"]._replace(name=field.name) for field in dataclasses.fields(Settings)
}


def to_flags(values: Mapping[str, Any]) -> list[str]:
    return [flag for name, value in values.items() if value is not None for flag in OPTIONS[name].flags(value)]


def from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """The values of the CPULAUNCH_* variables. An empty one counts as unset."""
    return {
        name: option.read(environ[option.variable], option.variable)
        for name, option in OPTIONS.items()
        if environ.get(option.variable, "").strip()
    }
