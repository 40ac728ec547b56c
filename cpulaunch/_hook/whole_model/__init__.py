"""The accelerations. Each changes how torch computes, and nothing that the script can save."""

from __future__ import annotations

import sys
from importlib import import_module

from ..core.imports import after_import
from ..core.notices import notices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

AROUND_THE_MODEL = ("channels_last", "bf16", "compile", "ipex")


def install(config: dict[str, Any]) -> None:
    notices.quiet = config["quiet"]
    use = config["use"]
    if "flush_denormals" in use:
        from ..fast import denormals

        denormals.install()
    if "fast_mkl" in use:
        from ..fast import mkl

        mkl.install()
    if "shm_allreduce" in use:
        _once_torch_is_imported("..collectives")
    if "fused_optimizer" in use:
        _once_torch_is_imported("..fast.optimizers")
    if operators := [name for name in use if name.startswith("fast_") and name != "fast_mkl"]:
        _once_torch_is_imported("..fast", operators)
    around = [name for name in AROUND_THE_MODEL if name in use]
    if around:
        _once_torch_is_imported(".calls", around)


def _once_torch_is_imported(module: str, *arguments: object) -> None:
    """These modules import torch at their top."""

    def accelerate(torch: Any) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
            notices.tell(f"accelerations need torch 2.4 or newer; {sys.executable} has {torch.__version__}")
        else:
            import_module(module, __name__).install(*arguments)

    after_import("torch", accelerate)
