"""The conda environments that scripts/environments makes."""

import shutil

import pytest

from tests.running import REPOSITORY


def environment(name):
    folder = REPOSITORY / ".environments" / name
    if not (folder / "conda-meta").is_dir():
        pytest.skip("run scripts/environments first" if shutil.which("micromamba") else "needs micromamba")
    return folder
