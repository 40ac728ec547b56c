"""Runs scripts with and without cpulaunch, and compares what they got."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
CPULAUNCH = (sys.executable, "-m", "cpulaunch", "--profile", "none")


def run(command, cwd, env=None):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("CPULAUNCH_")}
    argv = [str(part) for part in command]
    done = subprocess.run(argv, cwd=cwd, env={**clean, **(env or {})}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


class Outcomes:
    """The results of one run of scenarios.py, by the scenario's name."""

    def __init__(self, launcher, folder, *names, env=None):
        self.folder = folder
        self.stderr = run([*launcher, HERE / "scenarios.py", folder, *names], folder, env).stderr

    def __getitem__(self, name):
        result = pickle.loads((self.folder / name).read_bytes())
        assert "crash" not in result, result["crash"]
        return result

    def said(self, name):
        return (self.folder / f"{name}.said").read_text()


def assert_same(got, expected, tolerance=1e-4, where="result"):
    """The same keys, types, strides and values; numbers within `tolerance`."""
    assert type(got) is type(expected), where
    if isinstance(expected, np.ndarray):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=where)
    elif isinstance(expected, dict):
        assert list(got) == list(expected), where
        for key in expected:
            assert_same(got[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(got) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(got[index], item, tolerance, f"{where}[{index}]")
    else:
        assert got == expected, where
