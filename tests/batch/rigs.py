"""Drives the real schedulers of scripts/rigs."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.batch.support import CPULAUNCH, PATIENCE, REPOSITORY, clean_environment, text_of, wait_for, write

EXAMPLE = REPOSITORY / "examples" / "resumable.py"
STEPS = 250
# One group for both rigs: they share the uninterrupted run, and would compete for the CPUs.
shared_rig = pytest.mark.xdist_group("real-schedulers")


@contextlib.contextmanager
def running(name, *programs):
    """Yields the command that enters the rig."""
    missing = [p for p in ("ip", *programs) if not shutil.which(p, path=os.environ["PATH"] + ":/usr/sbin:/sbin")]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True).returncode:
        pytest.skip("needs root, for namespaces")
    with tempfile.TemporaryDirectory(prefix="rig") as folder:
        argv = [REPOSITORY / "scripts" / "rigs" / f"{name}.sh", folder, "sh", "-c", "echo ready; read line"]
        env = clean_environment(folder)
        # The rig ends when its stdin closes, so also when pytest is killed.
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd="/") as rig:
            assert rig.stdout.readline() == b"ready\n"
            yield Path(folder, "enter")


class Login:
    """A user on the rig's first node, in a folder of their own."""

    def __init__(self, enter, folder, scheduler):
        self.enter, self.folder, self.scheduler = enter, folder, scheduler

    def attempt(self, *words):
        env = clean_environment(self.folder)
        argv = [self.enter, *words]
        return subprocess.run(argv, cwd=self.folder, env=env, capture_output=True, text=True, timeout=PATIENCE)

    def run(self, *words):
        result = self.attempt(*words)
        assert result.returncode == 0, result.stderr + self.log
        return result.stdout.strip()

    def batch(self, *words):
        own_state = ["--setup", f"export XDG_STATE_HOME={self.folder}", "--python", sys.executable]
        return self.run(
            *CPULAUNCH, "batch", "--scheduler", self.scheduler, "--submit", "--log", "log", *own_state, *words
        )

    @property
    def log(self):
        return text_of(self.folder / "log")

    def wait_for_log(self, text, count=1, seconds=PATIENCE):
        try:
            wait_for(lambda: self.log.count(text) >= count, seconds, pause=0.1)
        except AssertionError:
            pytest.fail(f"{text!r} did not come {count} times in:\n{self.log}")

    def train_across_two_walltimes(self, *flags):
        """Returns the job's id, once the example has been stopped twice and has then finished.

        The warning comes a few seconds after the start, and twice as late after each run that had no time to train.
        """
        write(
            self.folder / "pace.sh",
            """
            trained=$(grep ': steps ' log | grep -cvE 'steps ([0-9]+) to \\1 ') || true
            runs=$(grep -c 'restart .* of at most' log) || true
            export PAUSE=$((trained < 2 ? 2 : 0))
            export CPULAUNCH_MARGIN=$((trained < 2 ? 300 - (20 << (runs - trained)) : 60))
            """,
        )
        script = write(self.folder / "train.sh", f"{sys.executable} {EXAMPLE} --steps {STEPS} --pause $PAUSE\n")
        job = self.batch(*flags, "--walltime", "5m", "--requeue", "9", "--setup", f". {self.folder}/pace.sh", script)
        self.wait_for_log(f"to {STEPS} of", seconds=780)
        return job


def _tensor_bytes(checkpoint):
    import zipfile

    with zipfile.ZipFile(checkpoint) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "/data/" in name}


@functools.cache
def _uninterrupted():
    with tempfile.TemporaryDirectory() as folder:
        argv = [*CPULAUNCH, "--ddp", "2", "--threads", "1", EXAMPLE, "--steps", str(STEPS)]
        subprocess.run(argv, cwd=folder, env=clean_environment(folder), check=True, timeout=PATIENCE)
        return _tensor_bytes(Path(folder, "checkpoint.pt"))


def assert_weights_of_an_uninterrupted_run(login):
    spans = re.findall(r": steps (\d+) to (\d+)", login.log)
    assert sum(first != last for first, last in spans) >= 3, login.log
    assert "2 ranks on 2 nodes" in login.log
    tensors = _tensor_bytes(login.folder / "checkpoint.pt")
    assert len(tensors) == 8  # two layers' weights and biases, and their momentum
    assert tensors == _uninterrupted()


REPORTS_AND_SAVES = """
    import os, signal, socket, sys, time
    run = f"rank {os.environ.get('RANK', 0)} run {os.environ['CPULAUNCH_RESTART_COUNT']}"
    def save(number, frame):
        time.sleep(1 if os.environ.get("RANK") == "1" else 0)
        with open("log", "a") as log:
            print("saved", run, file=log)
        sys.exit(0)
    signal.signal(signal.SIGUSR1, save)
    with open("log", "a") as log:
        print("up", run, "on", socket.gethostname(), file=log)
    time.sleep(600 if run.endswith("run 0") else 0)
"""
