"""A mock cluster that runs one job at a time, when the test says so."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
CPULAUNCH = [sys.executable, "-m", "cpulaunch"]
PATIENCE = 120
_COMMANDS = {
    "torque": ("qsub", "qstat", "qmgr"),
    "openpbs": ("qsub", "qstat", "qmgr"),
    "lsf": ("bsub", "bjobs", "brequeue"),
    "flux": ("flux",),
}


def wait_for(condition, seconds=PATIENCE, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return found


def text_of(path):
    return path.read_text() if path.exists() else ""


def clean_environment(home):
    kept = {name: os.environ[name] for name in ("PATH", "LANG", "LD_LIBRARY_PATH") if name in os.environ}
    return {**kept, "HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{kept['PATH']}"}


def write(path, source):
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path.name


def signal_every_process(pid, number):
    """As a scheduler does."""
    top = psutil.Process(pid)
    for process in [top, *top.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Cluster:
    def __init__(self, scheduler, folder):
        self.scheduler, self.folder = scheduler, folder
        self.spool = folder / "spool"
        self.started = []
        for part in ("bin", "aux", "mom_priv/jobs"):
            (self.spool / part).mkdir(parents=True)
        for command in _COMMANDS[scheduler]:
            words = [
                sys.executable,
                "-IS",
                Path(__file__).with_name("mock_commands.py"),
                self.spool,
                scheduler,
                command,
            ]
            (self.spool / "bin" / command).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
            (self.spool / "bin" / command).chmod(0o755)
        self.env = clean_environment(folder)
        self.env["PATH"] = f"{self.spool / 'bin'}:{self.env['PATH']}"

    def command(self, *words, stdin=None):
        return subprocess.run(words, cwd=self.folder, env=self.env, input=stdin, capture_output=True, text=True)

    def batch(self, *words):
        result = self.command(*CPULAUNCH, "batch", "--scheduler", self.scheduler, "--submit", *words)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def queued(self):
        jobs = (json.loads(path.read_text()) for path in sorted(self.spool.glob("*.json")))
        return [job for job in jobs if job["queued"]]

    def mark(self, job, queued):
        path = self.spool / (job["id"].lstrip("f").partition(".")[0] + ".json")
        path.write_text(json.dumps({**job, "queued": queued}))

    def _variables(self, job):
        host = socket.gethostname()
        if self.scheduler == "lsf":
            requeue = {"LSB_EXIT_REQUEUE": job["options"]["-Q"]} if "-Q" in job["options"] else {}
            return {"LSB_JOBID": job["id"], "LSB_JOBINDEX": "0", "LSB_MCPU_HOSTS": f"{host} 2", **requeue}
        if self.scheduler == "flux":
            return {"FLUX_URI": f"local://{self.spool}/{job['id']}", "MOCK_JOB": job["id"]}
        nodes = self.spool / "aux" / job["id"]
        nodes.write_text(f"{host}\n" * (2 if self.scheduler == "torque" else 1))
        own = {"PBS_NUM_PPN": "2", "PBS_VERSION": "TORQUE-6.1.3"} if self.scheduler == "torque" else {"NCPUS": "2"}
        return {"PBS_JOBID": job["id"], "PBS_NODEFILE": str(nodes), "PBS_O_WORKDIR": job["cwd"], **own}

    def start(self):
        """Start the one job that waits."""
        (self.job,) = self.queued()
        self.mark(self.job, queued=False)
        script = self.spool / "mom_priv" / "jobs" / f"{self.job['id']}.SC"
        script.write_text(self.job["script"])
        (self.folder / "ready").unlink(missing_ok=True)
        with open(self.folder / "job.out", "w") as output:
            self.process = subprocess.Popen(
                ["bash", script],
                cwd=self.job["cwd"],
                env={**self.env, **self.job["env"], **self._variables(self.job)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.started.append(self.process)
        return self.process

    def start_until(self, marker="ready"):
        process = self.start()
        wait_for(lambda: (self.folder / marker).exists() or process.poll() is not None)
        assert process.poll() is None, self.output
        return process

    def finish(self):
        status = self.process.wait(PATIENCE)
        if self.scheduler == "lsf" and self.job["options"].get("-Q") == str(status):
            self.mark(self.job, queued=True)
        return status

    @property
    def output(self):
        return text_of(self.folder / "job.out")

    def close(self):
        for process in self.started:
            if process.poll() is None:
                signal_every_process(process.pid, 9)
                process.wait()
