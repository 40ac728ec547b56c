"""Runs one trial: a fresh launch of the user's script, measured and then ended."""

from __future__ import annotations

import codecs
import contextlib
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

from cpulaunch._hook.trial.ending import FINISHED, LEADER, RECORD
from cpulaunch.errors import UserError, shown
from cpulaunch.launch.hooks import hook_variable, hook_variables
from cpulaunch.trials import measurement as seen
from cpulaunch.trials.diversion import write_stand_ins
from cpulaunch.trials.measurement import Method, MetricReader, Observation
from cpulaunch.trials.processes import Family

POLL_SECONDS = 0.05
EXIT_POLL_SECONDS = 0.004  # Where the moment of the exit is the measurement.
CENSUS_SECONDS = 0.5  # A look at the process table costs the trial CPU time, so it is rare.
TAIL_BYTES = 8192
LONGEST_TEMP_DIR = 30  # multiprocessing puts sockets there, whose paths hold 108 bytes.
_NO_MEMORY = re.compile(r"MemoryError|(can't|cannot) allocate memory|out[ -]of[ -]memory|bad_alloc|\bOOM\b", re.I)


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    environ: Mapping[str, str]
    ranks: int = 1
    plain: bool = False  # No launcher will put the hook on PYTHONPATH.


@contextlib.contextmanager
def _trial_folder() -> Iterator[str]:
    parent = None if len(tempfile.gettempdir()) <= LONGEST_TEMP_DIR else "/tmp"
    folder = os.path.realpath(tempfile.mkdtemp(prefix="cpulaunch-", dir=parent))
    try:
        for name in ("out", "tmp"):
            os.mkdir(os.path.join(folder, name))
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not leave stopped processes behind."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment(command: Command, method: Method, folder: str, unprotected: Sequence[str]) -> dict[str, str]:
    files = {"folder": folder, "unprotected": list(unprotected)}
    timing = {"measure": method.measure, "seconds": method.seconds, "warmup": method.warmup}
    write_stand_ins(f"{folder}/bin", files)
    return {
        **command.environ,
        **(hook_variables({}, command.environ) if command.plain else {}),
        **hook_variable("trial", {**files, **timing, "ranks": command.ranks, "runner": os.getpid()}),
        "PATH": os.pathsep.join([f"{folder}/bin", command.environ.get("PATH", os.defpath)]),
        "CPULAUNCH_TRIAL": "1",
        "CPULAUNCH_PROFILE": "none",
        "PYTHONUNBUFFERED": "1",
        "WANDB_MODE": "disabled",  # Its service process would file every trial as an experiment.
    }


class _Trial:
    def __init__(self, command: Command, method: Method, folder: str, unprotected: Sequence[str]) -> None:
        self.method, self.out = method, f"{folder}/out"
        self.metric = MetricReader(method) if method.measure == "metric" else None
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.peak = 0
        self.log = f"{folder}/output"
        environment = _environment(command, method, folder, unprotected)
        self.began = time.monotonic()
        with open(self.log, "ab") as output:
            self.process = subprocess.Popen(
                command.argv,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is ours: it would run the script's handlers.
            )
        self.family = Family(self.process.pid)

    def watch(self, timeout: float) -> Observation:
        with open(f"{self.out}/{LEADER}", "w") as file:
            file.write(str(self.process.pid))
        next_census = self.began + POLL_SECONDS
        pause = EXIT_POLL_SECONDS if self.method.measure == "wall" else POLL_SECONDS
        with open(self.log, "rb") as output:
            while True:
                time.sleep(pause)
                now, status = time.monotonic(), self.process.poll()
                if self._has_enough(output, now, ended=status is not None) or status == 0:
                    return self._measured(now - self.began)
                if status is not None:
                    return self._failure(status)
                if now - self.began > timeout:
                    detail = f"not done after {timeout:.0f} s; raise --timeout, or name a --metric"
                    return Observation(seen.HUNG, detail=detail)
                if now >= next_census:
                    next_census = now + CENSUS_SECONDS
                    self._census()

    def _has_enough(self, output: IO[bytes], now: float, ended: bool) -> bool:
        if self.metric is None:
            return os.path.exists(f"{self.out}/{FINISHED}")
        self.metric.feed(self.decoder.decode(output.read()) + ("\n" if ended else ""), now)
        return not ended and self.metric.has_enough(now)

    def _census(self) -> None:
        self.family.refresh()
        self.peak = max(self.peak, self.family.resident_bytes())
        script = self.family.unhooked_script()
        if script:
            raise UserError(
                f"{shown(script)} runs without the hook that protects your files, so the trial was ended; "
                "keep $PYTHONPATH in the wrapper, and drop python's -I, -E and -S"
            )

    def _records(self) -> list[Mapping[str, Any]]:
        records = []
        for path in glob.glob(f"{glob.escape(self.out)}/*{RECORD}"):
            with open(path) as file:
                records.append(json.load(file))
        return seen.side_by_side(records)

    def _measured(self, seconds: float) -> Observation:
        if self.metric is not None:
            value = self.metric.value()
            if value is None:
                return Observation(seen.UNMEASURED, detail="no positive number in the output matches --metric")
            return Observation(seen.OK, value, "metric", traits={"measure": "metric"})
        records = self._records()
        if not records and self.method.measure in ("auto", "wall"):
            return Observation(seen.OK, seconds, "s", traits={"measure": "wall"})
        if not records:
            detail = f"the script ended after too few {self.method.measure}; use --measure wall or --metric"
            return Observation(seen.UNMEASURED, detail=detail)
        self.family.refresh()
        peak = sum(record["peak_bytes"] for record in records)
        peak += self.family.private_bytes({record["pid"] for record in records})
        traits = {name: records[0][name] for name in ("loader", "waiting", "convolutions")}
        traits.update(measure=records[0]["kind"], processes=len(records))
        rate, unit = seen.joint_rate(records)
        return Observation(seen.OK, rate, unit, peak_bytes=peak, losses=seen.joint_losses(records), traits=traits)

    def _failure(self, status: int) -> Observation:
        with open(self.log, "rb") as output:
            output.seek(max(0, os.path.getsize(self.log) - TAIL_BYTES))
            text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.read().decode(errors="replace"))
        lines = [line for line in ("".join(filter(str.isprintable, raw)).strip() for raw in text.splitlines()) if line]
        cause = next((line for line in reversed(lines) if re.search(r"(Error|Exception)\b", line)), None)
        last = (cause or (lines[-1] if lines else "no output"))[:300]
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return Observation(seen.OUT_OF_MEMORY, detail="killed by SIGKILL, as the kernel does when memory runs out")
        how = f"status {status}" if status > 0 else signal.strsignal(-status)
        return Observation(seen.OUT_OF_MEMORY if _NO_MEMORY.search(last) else seen.CRASHED, detail=f"{how}: {last}")


def run_trial(command: Command, method: Method, timeout: float, unprotected: Sequence[str] = ()) -> Observation:
    if sys.platform == "win32":
        raise UserError("trials cannot protect your files on Windows; run compare and tune under WSL")
    with _trial_folder() as folder:
        try:
            trial = _Trial(command, method, folder, unprotected)
        except OSError as error:
            return Observation(seen.REFUSED, detail=f"{command.argv[0]}: {error.strerror}")
        try:
            result = trial.watch(timeout)
        finally:
            with _uninterrupted():
                trial.family.end()
                trial.process.wait()
    peak = result.peak_bytes or trial.peak or None
    return replace(result, duration=time.monotonic() - trial.began, peak_bytes=peak)
