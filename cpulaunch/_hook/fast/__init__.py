"""Faster replacements for torch's CPU operators.

A flag `--fast-NAME` switches on the module NAME, by its `install()`, once torch is imported. What the modules share is
in calls.py (which calls are ours, and their derivatives), streams.py (random numbers) and native.py with build.py (C).
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

from ..core.safety import guarded


def install(accelerations: list[str]) -> None:
    """Install those of the accelerations, named as in the settings, that are modules here."""

    def install_one(module: str) -> None:
        import_module(module).install()

    for name in accelerations:
        module = f"{__name__}.{name.removeprefix('fast_')}"
        if find_spec(module):
            guarded(install_one, "--" + name.replace("_", "-"))(module)
