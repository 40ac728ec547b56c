"""The environments that scripts/environments makes."""

import shutil

import pytest

from tests.running import REPOSITORY


def environment(name):
    folder = REPOSITORY / ".environments" / name
    if not (folder / "bin").is_dir():
        available = name in ("newest", "ipex") or shutil.which("micromamba")
        pytest.skip("run scripts/environments first" if available else "needs micromamba")
    return folder
