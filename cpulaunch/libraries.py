"""The allocators and OpenMP runtimes that a launch can preload: their file names, and how to get each."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from cpulaunch.errors import UserError
from cpulaunch.model import Runtime


class Library(NamedTuple):
    stems: tuple[str, ...]
    debian: str
    conda: str


LIBRARIES = {
    "jemalloc": Library(("libjemalloc",), "libjemalloc2", "jemalloc"),
    "tcmalloc": Library(("libtcmalloc_minimal", "libtcmalloc"), "libtcmalloc-minimal4", "gperftools"),
    "mimalloc": Library(("libmimalloc",), "libmimalloc2.0", "mimalloc"),
    "intel": Library(("libiomp5",), "", ""),
    "llvm": Library(("libomp",), "libomp5", "llvm-openmp"),
    "gnu": Library(("libgomp",), "libgomp1", "libgomp"),
}


def openmp_vendor(path: str) -> str | None:
    """Which OpenMP runtime a library is, by name."""
    found = re.match(r"lib(gomp|iomp5|omp)\b", os.path.basename(path).replace("iomp5md", "iomp5"))
    return {"gomp": "gnu", "iomp5": "intel", "omp": "llvm"}[found[1]] if found else None


def install_hint(name: str) -> str:
    """For a library, or for a program whose packages have its name."""
    if name == "intel":
        return "`pip install intel-openmp`"
    _, debian, conda = LIBRARIES.get(name, ((), name, name))
    return f"`conda install -c conda-forge {conda}` (no root) or `apt install {debian}`"


def missing_library(flag: str, name: str, runtime: Runtime) -> UserError:
    if name in runtime.broken:
        return UserError(f"{flag} {name}: {runtime.broken[name]} does not load here; use {flag} auto, or reinstall it")
    return UserError(f"{flag} {name}: it is not installed; use {flag} auto, or {install_hint(name)}")
