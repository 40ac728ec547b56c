"""`python -m cpulaunch.build_kernels` builds the C code of --fast, for nodes that share this cache and have no gcc."""

from __future__ import annotations

import platform
import sys

from cpulaunch._hook.core.notices import first_line
from cpulaunch._hook.fast import build


def main() -> None:
    cache, sources = build.cache_folder(), sorted(build.SOURCES.glob("*.c"))
    for instructions in build.VECTOR_FLAGS if platform.machine() == "x86_64" else [platform.machine()]:
        try:
            for source in sources:
                build.library(source.stem, instructions, cache)
        except OSError as error:
            sys.exit(f"cpulaunch: cannot build the kernels in {cache}: {first_line(error)}")
        print(f"{len(sources)} kernels for {instructions} are in {cache}")


if __name__ == "__main__":
    main()
