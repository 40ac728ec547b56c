"""Starts a helper process by path: `python entry.py MODULE ARGS...` calls that module's `main(ARGS)`.

It loads this copy of cpulaunch and nothing else of the launcher's environment, so it works under the
user's Python after a pipx install, and in the bare environment that ssh or pbsdsh gives.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys


def load_package() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = importlib.util.spec_from_file_location("cpulaunch", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec and spec.loader
    sys.modules["cpulaunch"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    load_package()
    sys.exit(importlib.import_module(f"cpulaunch.cluster.{sys.argv[1]}").main(sys.argv[2:]))
