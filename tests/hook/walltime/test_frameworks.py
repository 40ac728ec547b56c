"""The Trainer and Lightning cross walltimes with no edit. tests/batch has them as two ranks on a real Slurm."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.running import REPOSITORY


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_chains_of_jobs(launch, framework):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    env = {"PYTHONPATH": str(REPOSITORY / "cpulaunch/_hook/boot")}
    launch(Path(__file__).with_name("chains.py"), framework, command=[sys.executable], env=env).succeeds()
