"""A launch in the background, whose ranks talk back through files."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap

import psutil

from tests.cluster.hosts import wait_for

CPULAUNCH = [sys.executable, "-m", "cpulaunch"]
_FOREIGN = ("SLURM", "PBS_", "LSB_", "FLUX_", "OMP", "CPULAUNCH_", "GLOO_", "MASTER_", "SSH_", "XDG_")

PRELUDE = """
import gc, json, os, signal, socket, sys, time
RANK, ROUND = int(os.environ.get("RANK", 0)), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
HERE = os.path.dirname(os.path.abspath(__file__))
def report(name, value=True):
    with open(f"{HERE}/{name}.{os.getpid()}", "w") as file:
        json.dump(value, file)
    os.replace(file.name, f"{HERE}/{name}")
def wait_for(name):
    while not os.path.exists(f"{HERE}/{name}"):
        time.sleep(0.05)
def facts():
    return dict(os.environ, host=socket.gethostname(), cwd=os.getcwd(), args=sys.argv[1:], pid=os.getpid(),
                parent=os.getppid(), cpus=sorted(os.sched_getaffinity(0)))
def total():
    gc.disable()  # these two spare the test much of torch's start and exit
    import torch, torch.distributed as dist
    gc.freeze()
    dist.init_process_group("gloo")
    value = torch.tensor(RANK + 1)
    dist.all_reduce(value)
    dist.barrier()
    dist.destroy_process_group()
    return value.item()
"""


class Runs:
    """The launches of one test, in one folder that all hosts share."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        (folder / "home").mkdir()
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
        self.environ.update(HOME=str(folder / "home"))

    def script(self, source):
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(source))

    def start(self, *command, on=(), env=None):
        if on:
            on = [*on, "env", "-C", str(self.folder)]
        run = Run([*on, *map(str, command)], self.folder, {**self.environ, **(env or {})}, len(self.started))
        self.started.append(run)
        return run

    def launch(self, *words, **options):
        return self.start(*CPULAUNCH, *words, **options)

    def value(self, name):
        path = self.folder / name

        def arrived():
            over = all(run.process.poll() is not None for run in self.started)
            assert path.exists() or not over, f"ended without {name}: {self.errors()}"
            return path.exists()

        wait_for(arrived, lambda: f"{name}: {self.errors()}")
        return json.loads(path.read_text())

    def release(self, name):
        (self.folder / name).touch()

    def errors(self):
        return "\n".join(run.errors for run in self.started)

    def survivors(self):
        """Every process of a launch works in the test's folder, on whichever host."""
        found = psutil.process_iter(["cwd"])
        return [process for process in found if process.info["cwd"] == str(self.folder)]

    def expect_no_survivors(self):
        wait_for(lambda: not self.survivors(), lambda: [p.cmdline() for p in self.survivors()], patience=60)

    def close(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for run in self.started:
            run.process.kill()
            run.process.wait()


class Run:
    def __init__(self, command, folder, environ, number):
        self._out, self._err = folder / f"out{number}", folder / f"err{number}"
        with open(self._out, "w") as out, open(self._err, "w") as err:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def status(self):
        wait_for(lambda: self.process.poll() is not None, lambda: f"the end: {self.errors}")
        return self.process.returncode

    def succeeds(self):
        assert self.status() == 0, self.errors
        return self

    @property
    def output(self):
        return self._out.read_text()

    @property
    def errors(self):
        return self._err.read_text()

    @property
    def last_line(self):
        return self.errors.splitlines()[-1]
