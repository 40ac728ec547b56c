"""Runs inside the script's Python, as the package `_cpulaunch_hook`.

It may use only the standard library and relative imports: that Python need not have cpulaunch.
Each variable CPULAUNCH_HOOK_<FEATURE> holds the JSON config for `install` in that feature's module.
"""

from __future__ import annotations

import os
import sys

FEATURE_PREFIX = "CPULAUNCH_HOOK_"
EXIT_SOLO = 78  # EX_CONFIG, of ranks that train alone
CARRIED = "CPULAUNCH_CARRIED"  # the plan's variables, for a container that drops the host's
# Mapped into each process that has both torch and the hook, so that /proc/PID/maps tells who has it.
MARKER = "/_hook/boot/sitecustomize.py"
_MODULES = {  # of the features that share a room
    "threads": "defaults.threads",
    "placement": "defaults.placement",
    "memory": "defaults.memory",
    "preloads": "defaults.preloads",
    "gloo": "ranks.gloo",
    "rank_checks": "ranks.rank_checks",
    "trial": "trial.progress",
    "diversion": "trial.diversion",
}


def activate() -> None:
    import json
    from importlib import import_module

    from .core.imports import before_first_import, provide_cpulaunch
    from .core.notices import notices
    from .core.safety import claim_training, guarded, say
    from .core.steps import on_first_model
    from .defaults.open_files import allow_open_files
    from .defaults.precision import check_first_backward

    provide_cpulaunch()
    planned = guarded(_restore_carried, CARRIED)() or {}
    on_first_model(claim_training)
    on_first_model(check_first_backward)
    if sys.platform == "linux":
        before_first_import(["torch"], _map_marker)
        before_first_import(["torch"], allow_open_files)
    for variable in sorted(name for name in os.environ if name.startswith(FEATURE_PREFIX)):
        feature = variable[len(FEATURE_PREFIX) :].lower()
        try:
            import_module("." + _MODULES.get(feature, feature), __name__).install(json.loads(os.environ[variable]))
        except Exception as error:
            say(f"cannot use {variable} ({error!r}); the job goes on without {feature}")
            del os.environ[variable]  # or each of its Pythons would say the same
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        if name in planned and os.environ[name] != planned[name]:
            notices.tell(f"the container's {name}={os.environ[name]} wins over the planned {planned[name]}")


def _restore_carried() -> dict[str, str]:
    import json

    planned: dict[str, str] = json.loads(bytes.fromhex(os.environ.pop(CARRIED, "")) or "{}")
    os.environ.update({name: value for name, value in planned.items() if name not in os.environ})
    return planned


def _map_marker() -> None:
    import ctypes  # the mmap module would keep a descriptor open

    with open(os.path.dirname(__path__[0]) + MARKER, "rb") as file:
        no_access, private = 0, 2
        ctypes.CDLL(None).mmap(None, ctypes.c_size_t(1), no_access, private, file.fileno(), ctypes.c_long(0))
