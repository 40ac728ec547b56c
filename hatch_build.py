"""Builds the native libraries into the wheel, or into the clone for an editable install."""

import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from cpulaunch.native.build import BuildFailed, build

        self.scratch = tempfile.TemporaryDirectory()
        try:
            built = build(Path(self.root, "cpulaunch/native") if version == "editable" else Path(self.scratch.name))
        except BuildFailed as error:
            self.app.display_warning(f"cpulaunch goes without its native libraries: {error}")
            return
        if version != "editable":
            build_data["force_include"].update({str(path): f"cpulaunch/native/{path.name}" for path in built})
            # No library uses a particular Python's interface.
            build_data.update(pure_python=False, tag="py3-none-" + sysconfig.get_platform().replace("-", "_"))
