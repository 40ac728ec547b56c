"""`python -m cpulaunch.build_kernels` adds the native libraries to a cpulaunch that was installed without gcc."""

from __future__ import annotations

import sys
from pathlib import Path

from cpulaunch._hook.core.library import FOLDER
from cpulaunch.native.build import BuildFailed, build


def main() -> None:
    try:
        built = build(Path(FOLDER).absolute())
    except (BuildFailed, OSError) as error:
        sys.exit(f"cpulaunch: cannot build the native libraries in {FOLDER}: {error}")
    print(f"{', '.join(path.name for path in built)} are in {FOLDER}")


if __name__ == "__main__":
    main()
