"""The launchers that cpulaunch is measured against, each at its best."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from benchmarks.harness import PYTHON, Variant
from cpulaunch.libraries import LIBRARIES
from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import read_runtime

TORCHRUN = (*PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node")


def installed_libraries() -> dict[str, str]:
    return dict(read_runtime(Root(), sys.executable, os.environ, LIBRARIES).libraries)


def run_cpu(folder: Path) -> Variant:
    """run_cpu finds tcmalloc and Intel OpenMP only under unversioned names in an environment's lib/."""
    libraries, links = installed_libraries(), folder / "peer" / "lib"
    links.mkdir(parents=True, exist_ok=True)
    for name, link in (("tcmalloc", "libtcmalloc.so"), ("intel", "libiomp5.so")):
        (links / link).unlink(missing_ok=True)
        if name in libraries:
            (links / link).symlink_to(libraries[name])
        else:
            print(f"run_cpu is not at its best: {link} is not installed; see docs/benchmarks.md")
    return Variant((*PYTHON, "-m", "torch.backends.xeon.run_cpu"), {"VIRTUAL_ENV": str(links.parent)})
