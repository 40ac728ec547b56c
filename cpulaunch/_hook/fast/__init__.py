"""All of --fast: families of faster operators, each switched on once the self-check has passed it."""

from __future__ import annotations

import sys
from importlib import import_module

from ..core.imports import after_import
from ..core.notices import first_line, notices
from ..core.torch_internals import is_too_old
from .families import families_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(config: dict[str, Any]) -> None:
    notices.quiet, use = config["quiet"], config["use"]
    for setting, module in ("flush_denormals", ".denormals"), ("fast_mkl", ".mkl"), ("fast", ".deferred_gc"):
        if setting in use:
            import_module(module, __name__).install()

    def install_families(torch: Any) -> None:
        if not is_too_old(torch):
            _install_families(use)

    if families_for(use):
        after_import("torch", install_families)


def _install_families(use: list[str]) -> None:
    """These modules import torch at their top."""
    if sys.platform != "linux":
        return notices.tell("--fast goes on with torch's own operators: ours are for Linux")
    from . import native, self_check

    try:
        native.load()
    except (OSError, AttributeError) as error:
        return notices.tell(f"--fast goes on with torch's own operators: {error}")
    native.end_team_before_forks()
    wanted = families_for(use)
    failures = {name: reason for name, reason in self_check.verdicts(wanted).items() if reason}
    for name in (name for name in wanted if name not in failures):
        try:
            from . import operators

            operators.flags.update(use)
            operators.gated = self_check.GATES not in failures
            import_module(f".{name}", __name__).install()
        except Exception as error:
            failures[name] = first_line(error)
    if failures:
        names, reason = ", ".join(failures).replace("_", " "), next(iter(failures.values()))
        notices.tell(f"--fast goes on without {names}, which failed here ({reason}); see `cpulaunch doctor --fast`")
