"""Runs inside the script's Python, as the package `_cpulaunch_hook`.

It may use only the standard library and relative imports: that Python need not have cpulaunch.
Each variable CPULAUNCH_HOOK_<FEATURE> holds the JSON config for `install` in the module <feature>.
"""

from __future__ import annotations

import os

FEATURE_PREFIX = "CPULAUNCH_HOOK_"


def activate() -> None:
    import json
    from importlib import import_module

    from .imports import provide_cpulaunch
    from .safety import claim_main, guarded

    def install(variable: str) -> None:
        feature = import_module("." + variable[len(FEATURE_PREFIX) :].lower(), __name__)
        feature.install(json.loads(os.environ[variable]))

    claim_main()
    provide_cpulaunch()
    for variable in sorted(name for name in os.environ if name.startswith(FEATURE_PREFIX)):
        guarded(install)(variable)
