"""Runs the real command, and lets a throw-away script talk back."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

CPULAUNCH = [sys.executable, "-m", "cpulaunch"]
REPOSITORY = Path(__file__).parent.parent
CPUS = sorted(os.sched_getaffinity(0))
PATIENCE = 180

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")

PRELUDE = """\
import json, os, signal, sys, time
RANK = int(os.environ.get("RANK", 0))
def report(name, value=True):
    with open(f"{name}.{os.getpid()}.part", "w") as file:
        json.dump(value, file)
    os.replace(file.name, name)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def mask(thread=0):
    return sorted(os.sched_getaffinity(thread))
"""


def wait_until(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)
    return result


class Run:
    def __init__(self, folder, index, words, script=None, env=None, prefix=(), command=CPULAUNCH, **streams):
        self.folder = folder
        self._mark = f"{folder}/{index}"
        self._out, self._err = folder / f".out{index}", folder / f".err{index}"
        if script is not None:
            (folder / "job.py").write_text(PRELUDE + textwrap.dedent(script))
        with open(self._out, "w") as out, open(self._err, "w") as err:
            self.process = subprocess.Popen(
                [*map(str, prefix), *map(str, command), *map(str, words)],
                cwd=folder,
                env={**os.environ, "TEST_RUN": self._mark, **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **streams},
            )

    @property
    def status(self):
        """Waits for the end. A death by signal is 128 + its number, as in a shell."""
        code = self.process.wait(PATIENCE)
        return 128 - code if code < 0 else code

    @property
    def out(self):
        self.process.wait(PATIENCE)
        return self._out.read_bytes().decode()

    @property
    def err(self):
        self.process.wait(PATIENCE)
        return self._err.read_bytes().decode()

    def succeeds(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        return json.loads(self.succeeds().out)

    def value(self, name):
        """What the script gave to `report(name, value)`."""
        path = self.folder / name
        wait_until(lambda: path.exists() or self.process.poll() is not None, name)
        assert path.exists(), f"no {name}; stderr: {self.err}"
        return json.loads(path.read_text())

    def touch(self, name):
        (self.folder / name).touch()

    def survivors(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"TEST_RUN={self._mark}".encode() in (entry / "environ").read_bytes().split(b"\0"):
                    found.append(int(entry.name))
        return found

    def leaves_nothing(self):
        return wait_until(lambda: not self.survivors(), "the last process to end", patience=20)

    def close(self):
        for pid in self.survivors():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
