"""The variables that load cpulaunch._hook into the script's Python."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from cpulaunch._hook import FEATURE_PREFIX

BOOT_DIR = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_hook", "boot")


def hook_variable(feature: str, config: object) -> dict[str, str]:
    return {FEATURE_PREFIX + feature.upper(): json.dumps(config, separators=(",", ":"))}


def hook_variables(features: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` so that any Python installs these features."""
    theirs = environ.get("PYTHONPATH")
    paths = [path for path in theirs.split(os.pathsep) if path != BOOT_DIR] if theirs else []
    variables = {"PYTHONPATH": os.pathsep.join([BOOT_DIR, *paths])}
    for feature, config in features.items():
        variables.update(hook_variable(feature, config))
    return variables
