"""One trial: a fresh launch of the user's script, which can be paused, is measured, and is then killed."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cpulaunch.launch.hooks import hook_variable, hook_variables
from cpulaunch.process import signals, tree
from cpulaunch.trials.measurement import (
    CRASHED,
    HUNG,
    OK,
    OUT_OF_MEMORY,
    REFUSED,
    UNMEASURED,
    Method,
    MetricReader,
    Observation,
)
from cpulaunch.trials.processes import Processes, hold_lock
from cpulaunch.trials.protection import Protection
from cpulaunch.trials.redaction import Secrets
from cpulaunch.trials.timing import FEWEST_STEPS, ProgressLog, joint_result, side_by_side

_SCAN_SECONDS = 0.5  # Listing the processes costs the trial CPU time, so it is rare.
_TAIL_BYTES, _TAIL_LINES = 16384, 40
_LEAST_FREE_BYTES = 1 << 30
_FROM_A_SHELL = re.compile(r"[^:]+: (line )?\d+: ")
_NO_MEMORY = re.compile(r"MemoryError|(can't|cannot) allocate memory|out[ -]of[ -]memory|bad_alloc|\bOOM\b", re.I)


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    environ: Mapping[str, str]
    ranks: int = 1
    plain: bool = True  # No launcher of ours will bring the hook in.
    repeatable: bool = False  # It gets a seed, and its result tells what its first batches held.


def _now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class Trial:
    """It runs from the start. `poll` sets `result` once it has failed or ended; `close` must always follow."""

    def __init__(self, command: Command, method: Method, protection: Protection, timeout: float) -> None:
        self._command, self._method, self._protection, self._timeout = command, method, protection, timeout
        self.result: Observation | None = None
        self.ended_early = False  # By itself, after some steps but before half of its window.
        self.logs: list[ProgressLog] = []  # Of the processes that train side by side.
        self._logs: dict[int, ProgressLog] = {}
        self._metric = MetricReader(method) if method.measure == "metric" else None
        self._decoder, self._decoded = codecs.getincrementaldecoder("utf-8")("replace"), 0
        self._resident = self._private = 0
        self._child: subprocess.Popen[bytes] | None = None
        self.processes = Processes()
        self.folder = protection.new_folder()
        self._lock = hold_lock(f"{self.folder}/lock")
        self._least_free = min(_LEAST_FREE_BYTES, shutil.disk_usage(self.folder).free // 10)
        self._ran = self._next_scan = 0.0
        self._resumed_at = _now()
        self._paused_at: float | None = None

    def start(self) -> None:
        command, method = self._command, self._method
        config = {"folder": self.folder, "measure": method.measure, "warmup": method.warmup}
        config["repeatable"] = command.repeatable
        environ = {
            **command.environ,
            **(hook_variables({}, command.environ) if command.plain else {}),
            **hook_variable("trial", config),
            "CPULAUNCH_TRIAL": "1",
            "CPULAUNCH_PROFILE": "none",
            "PYTHONUNBUFFERED": "1",
            "WANDB_MODE": "disabled",  # Its service process would file every trial as an experiment.
        }
        environ.update(self._protection.variables(self.folder, environ))
        try:
            with open(f"{self.folder}/output", "ab") as output:
                self._child = subprocess.Popen(
                    command.argv,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is ours: it would run the script's handlers.
                    preexec_fn=self._confine,
                )
        except OSError as error:
            self.result = Observation(REFUSED, detail=f"{command.argv[0]}: {error.strerror}")
            return
        self._resumed_at = _now()
        self.processes.add(self._child.pid)
        self.processes.refresh()

    def _confine(self) -> None:
        try:
            self._protection.confine(self.folder)
        except OSError as error:
            os.write(2, f"cannot protect files, so the trial does not start ({error})\n".encode(errors="replace"))
            os._exit(1)

    def running_time(self, moment: float | None = None) -> float:
        """The seconds for which it had run by a moment of its latest turn."""
        moment = min(_now() if moment is None else moment, self._paused_at or float("inf"))
        return self._ran + max(0.0, moment - self._resumed_at)

    def pause(self) -> None:
        if self.result is None and self._paused_at is None:
            self.processes.send(signal.SIGSTOP)
            self._paused_at = _now()
            self.poll()
            if self.result is None:
                self.processes.refresh()
                self.processes.send(signal.SIGSTOP)  # For a process group that is new.

    def resume(self) -> None:
        if self.result is None and self._paused_at is not None:
            self._ran, self._resumed_at, self._paused_at = self.running_time(), _now(), None
            self.processes.send(signal.SIGCONT)

    @property
    def computes(self) -> bool:
        """Whether it has called its model, or has made a step."""
        return bool(self.logs) or os.path.exists(f"{self.folder}/computing")

    @property
    def is_warm(self) -> bool:
        return self._all_ranks_step() and all(log.start is not None or log.ended for log in self.logs)

    def has_enough(self, windows: int = 1) -> bool:
        if self._metric:
            return self._metric.has_enough(_now())
        least = windows * self._method.seconds, windows * FEWEST_STEPS
        full = [bool((w := log.window) and w.seconds >= least[0] and w.steps >= least[1]) for log in self.logs]
        return self._all_ranks_step() and any(full) and all(ok or log.ended for ok, log in zip(full, self.logs))

    def _all_ranks_step(self) -> bool:
        return bool(self.logs) and len(self.logs) >= max(self._command.ranks, self.logs[0].facts["ranks"])

    @property
    def step_seconds(self) -> float:
        before, last = self.logs[0].marks[-2:][0], self.logs[0].marks[-1]
        return (last.time - before.time) / max(1, last.steps - before.steps)

    @property
    def peak_bytes(self) -> int:
        return sum(log.marks[-1].peak_bytes for log in self.logs) + self._private if self.logs else self._resident

    def measure_workers(self) -> None:
        """Brings their share of `peak_bytes` up to date, which takes milliseconds."""
        self.processes.refresh()
        self._private = self.processes.private_bytes([pid for pid, log in self._logs.items() if log in self.logs])

    def poll(self) -> None:
        if self.result is not None or self._child is None:
            return
        status, seconds = self._child.poll(), self.running_time()
        self._read(ended=status is not None)
        if status is not None:
            timed = max((log.seconds for log in self._logs.values()), default=math.inf)
            self.ended_early = status == 0 and timed < self._method.seconds / 2
            self.result = self._measured(seconds) if status == 0 or self._outlasted_window() else self._failure(status)
        elif seconds > self._timeout and not self.has_enough():
            self.give_up(f"not done after {self._timeout:.0f} s; raise --timeout, or name a --metric")
        elif seconds >= self._next_scan:
            self._next_scan = seconds + _SCAN_SECONDS
            self._scan()

    def _scan(self) -> None:
        self.processes.refresh()
        self._resident = max(self._resident, self.processes.resident_bytes())
        if shutil.disk_usage(self.folder).free < self._least_free:
            detail = "its writes fill the temp dir; open large data sets read-only, or set TMPDIR"
            self.result = Observation(CRASHED, detail=detail)

    def _outlasted_window(self) -> bool:
        """What a script does later is not the trial's concern. In turns it may run for longer than it needs."""
        return self._metric is None and self.has_enough()

    def _read(self, ended: bool) -> None:
        if self._metric:
            with open(f"{self.folder}/output", "rb") as output:
                output.seek(self._decoded)
                text, self._decoded = self._decoder.decode(output.read()), output.tell()
            self._metric.feed(text + ("\n" if ended else ""), _now())
        for pid in map(int, os.listdir(f"{self.folder}/out")):
            log = self._logs.setdefault(pid, ProgressLog(f"{self.folder}/out/{pid}", self._method))
            if not log.ended:
                log.ended = ended or tree.parent(pid) is None
                log.read(self.running_time)
        self.logs = side_by_side(self._logs.values())

    def give_up(self, reason: str) -> None:
        self.result = Observation(HUNG, detail=reason, traits={"traceback": "\n".join(self._last_lines()[-5:])})

    def finish(self) -> None:
        """Takes the result of one that has enough."""
        if self.result is None:
            self.measure_workers()
            self.result = self._measured(self.running_time())

    def _measured(self, seconds: float) -> Observation:
        measure = self._method.measure
        if self._metric:
            value = self._metric.value()
            if value is None:
                return Observation(UNMEASURED, detail="no positive number in the output matches --metric")
            return Observation(OK, value, "metric", traits={"measure": "metric"})
        if self.logs:
            return joint_result(self.logs, self.peak_bytes)
        # A wrapper goes on after `python train.py > log` has failed.
        refused = (line + self._protection.advice(line) for line in self._last_lines() if self._is_shells_refusal(line))
        if detail := next(refused, None):
            return Observation(CRASHED, detail=detail)
        if measure in ("auto", "wall"):
            return Observation(OK, seconds, "s", traits={"measure": "wall"})
        return Observation(
            UNMEASURED, detail=f"the script ended after too few {measure}; use --measure wall or --metric"
        )

    def _is_shells_refusal(self, line: str) -> bool:
        return bool(_FROM_A_SHELL.match(line) and self._protection.advice(line))

    def _last_lines(self) -> list[str]:
        with open(f"{self.folder}/output", "rb") as output:
            output.seek(max(0, os.fstat(output.fileno()).st_size - _TAIL_BYTES))
            text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.read().decode(errors="replace"))
        text = Secrets(self._command.environ.items(), self._command.argv).hide(text)
        lines = ("".join(filter(str.isprintable, raw)).rstrip()[:300] for raw in text.splitlines())
        return [line for line in lines if line]

    def _failure(self, status: int) -> Observation:
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return Observation(OUT_OF_MEMORY, detail="killed by SIGKILL, as the kernel does when memory runs out")
        lines = self._last_lines()
        first = next((number for number, line in enumerate(lines) if "Traceback (most recent call" in line), -10)
        causes = [line for line in lines if re.search(r"(Error|Exception)\b", line)]
        cause = (causes or lines or ["no output"])[-1].strip()
        detail = f"{f'status {status}' if status > 0 else signal.strsignal(-status)}: {cause}"
        detail += self._protection.advice(cause)
        traits = {"traceback": "\n".join(lines[first:][-_TAIL_LINES:])}
        return Observation(OUT_OF_MEMORY if _NO_MEMORY.search(cause) else CRASHED, detail=detail, traits=traits)

    def close(self) -> None:
        """Kills it, without running the script's `finally` blocks, exit functions or signal handlers."""
        if not os.path.isdir(self.folder):
            return
        with signals.stops_deferred():
            if self.result:
                peak = self.result.peak_bytes or self._resident or None
                self.result = replace(self.result, duration=self.running_time(), peak_bytes=peak)
            if self._child:
                self.processes.kill(self._child.pid)
                self._child.wait()
            if self.result and os.path.exists(path := f"{self.folder}/samples"):
                with open(path) as file:
                    samples = [json.loads(line) for line in file if line.endswith("\n")]
                self.result = replace(self.result, traits={**self.result.traits, "samples": samples})
            os.close(self._lock)
            self._protection.remove_folder(self.folder)
