"""How to get each optional piece, with root and without."""

from __future__ import annotations

from cpulaunch.errors import UserError
from cpulaunch.model import Runtime

_PACKAGES = {  # Debian, conda-forge
    "jemalloc": ("libjemalloc2", "jemalloc"),
    "tcmalloc": ("libtcmalloc-minimal4", "gperftools"),
    "mimalloc": ("libmimalloc2.0", "mimalloc"),
    "llvm": ("libomp5", "llvm-openmp"),
    "gnu": ("libgomp1", "libgomp"),
    "numactl": ("numactl", "numactl"),
}


def install_hint(name: str) -> str:
    if name == "intel":
        return "`pip install intel-openmp`"
    debian, conda = _PACKAGES[name]
    return f"`conda install -c conda-forge {conda}` (no root) or `apt install {debian}`"


def missing_library(flag: str, name: str, runtime: Runtime) -> UserError:
    if name in runtime.broken:
        return UserError(f"{flag} {name}: {runtime.broken[name]} does not load here; use {flag} auto, or reinstall it")
    return UserError(f"{flag} {name}: it is not installed; use {flag} auto, or {install_hint(name)}")
