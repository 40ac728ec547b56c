"""Races commands in turns: all stay alive, and one runs at a time while the others are stopped.

A shared host drifts by tens of percent within seconds. Turns are shorter than that, so the drift falls on all alike.
They do not average out the luck of a process, such as its memory layout: a race is one sample of each command.
"""

from __future__ import annotations

import contextlib
import math
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cpulaunch.console import say
from cpulaunch.formatting import size
from cpulaunch.model import MemoryLimit
from cpulaunch.probe.memory import free_memory
from cpulaunch.process import signals
from cpulaunch.trials.measurement import CRASHED, HUNG, OK, REFUSED, Method, Observation
from cpulaunch.trials.processes import CAN_PAUSE
from cpulaunch.trials.protection import Protection, choose_protection
from cpulaunch.trials.trial import Command, Trial

SHORTEST_TURN, LONGEST_TURN = 0.1, 1.0  # Caches refill within a few milliseconds of a turn.
_TURNS_PER_LONG_STEP = 10
_SETTLE_SECONDS = 0.002  # For the threads of one turn to leave their cores before the next one's are placed.
_POLL_SECONDS = 0.02
_EXIT_POLL_SECONDS = 0.004  # Where the moment of the exit is the measurement.
_WAITING_SHARE, _WAITING_SAMPLES = 0.15, 4
_BLOCKED_SECONDS = 5.0
_BLOCKED = "it waits for ever while another copy is alive"
_MEMORY_RESERVE = 0.35  # With less than about this share free, the hook's allocator changes its ways.

_WAITS = "the steps sleep or wait on storage, which would go on while they are stopped"
_ENDS_EARLY = "the script ends before it has had its turns; give it more steps or time"
_WHOLE_RUNS = {"wall": "wall time needs whole runs", "metric": "the script's own clock would count the pauses"}


class _Misleading(Exception):
    """Why turns would not give true ratios."""


@dataclass
class Runner:
    """Measures commands against each other, and keeps what it learns about the script from one race to the next."""

    method: Method  # The first good trial settles "auto".
    protection: Protection
    separate: str | None = None  # Why commands are run one after another, and not in turns.
    memory_limits: Sequence[MemoryLimit] = ()
    note: Callable[[str], None] = say
    deadline: float = math.inf  # By time.monotonic. Trials that are not done by then count as hung.
    footprint: int = 0  # The largest peak memory of a trial so far.
    shuffler: random.Random = field(default_factory=random.Random)

    def __post_init__(self) -> None:
        if not CAN_PAUSE:
            self.separate = self.separate or "turns need Linux"
        self.separate = self.separate or _WHOLE_RUNS.get(self.method.measure)

    def spare_memory(self) -> float:
        """On a node that others have filled beyond the reserve, it is half of what they left."""
        return max(free_memory(self.memory_limits, _MEMORY_RESERVE), free_memory(self.memory_limits, 0) / 2)

    @property
    def capacity(self) -> int:
        """How many commands can take turns."""
        return 1 if self.separate else int(self.spare_memory() / max(1, 1.1 * self.footprint))

    def fall_back(self, reason: str) -> None:
        self.separate = reason
        self.note(f"separate runs from here on, which are less precise than turns: {reason}")

    def run(self, commands: Mapping[str, Command], timeout: float) -> Iterator[tuple[str, Observation]]:
        """One fresh process for each command, in their order. `timeout` is of a trial's own running time."""
        done = {} if self.separate or len(commands) < 2 else self._try_turns(commands, timeout)
        yield from done.items()
        for name in commands:
            if name not in done:
                yield name, self.alone(commands[name], timeout)

    def alone(self, command: Command, timeout: float) -> Observation:
        return self._race({"": command}, timeout)[""]

    def _try_turns(self, commands: Mapping[str, Command], timeout: float) -> dict[str, Observation]:
        try:
            results = self._race(commands, timeout)
            for name, result in results.items():
                suspect = result.status not in (OK, REFUSED, HUNG) or result.detail == _BLOCKED
                if suspect and result.took_turns and time.monotonic() < self.deadline:
                    results[name] = self.alone(commands[name], timeout)
                    if results[name].status == OK:
                        raise _Misleading(f"the script works only alone, as with a lock or a port ({result.detail})")
        except _Misleading as reason:
            self.fall_back(str(reason))
            return {}
        return results

    def _race(self, commands: Mapping[str, Command], timeout: float) -> dict[str, Observation]:
        """Leaves out the rest if the first trial shows that turns would mislead."""
        race = _Race(self, timeout)
        with race.cleanup:
            race.run(commands)
        results = {name: race.result_of(trial) for name, trial in race.trials.items()}
        for result in results.values():
            if weaker := self.protection.diverting(result.traceback):
                self.note("an overlay cannot take one of the script's writes, so Python's are diverted too")
                self.protection = weaker
                return self._race(commands, timeout)
        if self.protection.misses_automounts and any(result.status == CRASHED for result in results.values()):
            self.protection = replace(self.protection, misses_automounts=False)
            return self._race(commands, timeout)
        for result in results.values():
            if result.status == OK:
                self.settle(result.traits["measure"])
        if race.misleading:
            self.fall_back(race.misleading)
        return results

    def settle(self, measure: str) -> None:
        if self.method.measure == "auto":
            self.method = replace(self.method, measure=measure)


class _Race:
    def __init__(self, runner: Runner, timeout: float) -> None:
        self.runner, self.timeout = runner, timeout
        self.trials: dict[str, Trial] = {}
        self.cleanup = contextlib.ExitStack()
        self.misleading: str | None = None  # As found by the first trial, which then ran on alone.
        self._room = runner.spare_memory()
        self._overlapped: set[Trial] = set()
        self._samples: Counter[tuple[Trial, bool]] = Counter()  # By whether it was waiting.
        self._idle: dict[tuple[Trial, int], float] = {}  # Seconds, by the step that it is in.
        self._patience = _BLOCKED_SECONDS

    def result_of(self, trial: Trial) -> Observation:
        assert trial.result
        return replace(trial.result, traits={**trial.result.traits, "turns": trial in self._overlapped})

    def _alive(self) -> list[Trial]:
        for trial in self.trials.values():
            if trial.result is None and time.monotonic() > self.runner.deadline:
                if trial.has_enough():
                    trial.finish()
                else:
                    trial.give_up("the time was up")
            if trial.result is not None:
                trial.close()  # What is left of it must not run in another's turn.
                if trial.ended_early and trial in self._overlapped:
                    raise _Misleading(_ENDS_EARLY)  # One that stops by the clock has spent its time on pauses.
        return [trial for trial in self.trials.values() if trial.result is None]

    def run(self, commands: Mapping[str, Command]) -> None:
        waiting = list(commands.items())
        while waiting:
            # Start-up is mostly serial work, so several share it once their size is known.
            count = len(os.sched_getaffinity(0)) if self.runner.footprint and waiting[1:] else 1
            self._check_memory(len(waiting) if self._alive() or count > 1 else 0)
            batch, waiting = self._start(waiting[:count]), waiting[count:]
            if len(commands) == 1:
                return self._run_out(batch[0])
            self._await_first_steps(batch)
            for trial in batch:
                self._warm_up(trial)
            if (
                len(batch) == 1
                and not self._overlapped
                and (reason := self._reason_against_turns(batch[0], len(waiting)))
            ):
                self.misleading = reason
                return self._run_out(batch[0])
        self._take_turns()

    def _start(self, commands: Sequence[tuple[str, Command]]) -> list[Trial]:
        for name, command in commands:
            with signals.stops_deferred():  # Or a process could start whose id we never learn.
                trial = self.trials[name] = Trial(command, self.runner.method, self.runner.protection, self.timeout)
                self.cleanup.callback(trial.close)
                trial.start()
            if len(alive := self._alive()) > 1:
                self._overlapped.update(alive)
        return [self.trials[name] for name, _ in commands]

    def _await_first_steps(self, batch: list[Trial]) -> None:
        """Each is stopped as it begins to compute. --fast would else time its kernels on busy cores, and keep that."""
        stopped = set()
        while starting := [trial for trial in batch if trial in self._alive() and trial not in stopped]:
            time.sleep(_POLL_SECONDS)
            for trial in starting:
                self._sample(trial, _POLL_SECONDS)
                trial.poll()
                if trial.computes:
                    stopped.add(trial)
                    if len(batch) > 1:
                        trial.pause()

    def _warm_up(self, trial: Trial) -> None:
        trial.resume()
        while trial in self._alive() and not trial.is_warm:
            time.sleep(_POLL_SECONDS)
            self._sample(trial, _POLL_SECONDS)
            trial.poll()
        trial.pause()
        if trial.result is None:
            trial.measure_workers()
            self._patience = max(self._patience, trial.running_time())
            self.runner.footprint = max(self.runner.footprint, trial.peak_bytes)
            self.runner.settle(trial.logs[0].facts["kind"])

    def _sample(self, trial: Trial, seconds: float) -> None:
        """Notes whether it is at work, after it has run for so long. It may be waiting for a stopped one's lock."""
        waiting = trial.processes.are_waiting()
        if trial.logs and trial.logs[0].facts["certain"]:
            self._samples[trial, waiting] += 1
        step = trial, sum(len(log.marks) for log in trial.logs)
        # A process that polls for a lock is at work now and then.
        self._idle[step] = max(0.0, self._idle.get(step, 0.0) + seconds * (1 if waiting else -4))
        if trial in self._overlapped and self._idle[step] > self._patience and trial.result is None:
            trial.give_up(_BLOCKED)

    def _waits(self, trial: Trial) -> bool:
        waiting, working = self._samples[trial, True], self._samples[trial, False]
        return waiting >= max(_WAITING_SAMPLES, _WAITING_SHARE * (waiting + working))

    def _reason_against_turns(self, first: Trial, others: int) -> str | None:
        if first.result is not None:
            return _WHOLE_RUNS.get(first.result.traits["measure"], _ENDS_EARLY) if first.result.status == OK else None
        return _WAITS if self._waits(first) else self._memory_shortage(others)

    def _memory_shortage(self, to_come: int) -> str | None:
        needed = sum(trial.peak_bytes for trial in self._alive()) + to_come * self.runner.footprint
        if needed <= self._room:
            return None
        return f"together the variants need {size(needed)} of memory, and {size(max(0, self._room))} are to spare"

    def _check_memory(self, to_come: int) -> None:
        if (to_come or self._alive()[1:]) and (shortage := self._memory_shortage(to_come)):
            raise _Misleading(shortage)

    def _run_out(self, trial: Trial) -> None:
        trial.resume()
        while self._alive() and not trial.has_enough():
            time.sleep(_EXIT_POLL_SECONDS if self.runner.method.measure == "wall" else 2 * _POLL_SECONDS)
            trial.poll()
        trial.finish()

    def _take_turns(self) -> None:
        step = min((trial.step_seconds for trial in self._alive()), default=0)
        turn = min(max(step / _TURNS_PER_LONG_STEP, SHORTEST_TURN), LONGEST_TURN)
        while not all(trial.has_enough() for trial in self._alive()):
            # Quick ones drop out before a far slower one has its few steps.
            racing = [trial for trial in self._alive() if not trial.has_enough(windows=3)]
            for trial in self.runner.shuffler.sample(racing, len(racing)):
                time.sleep(_SETTLE_SECONDS)
                trial.resume()
                time.sleep(turn)
                self._sample(trial, turn)
                trial.pause()
                self._alive()
            self._check_memory(0)
        if any(self._waits(trial) for trial in self._overlapped if not trial.result or trial.result.status == OK):
            raise _Misleading(_WAITS)
        for trial in self._alive():
            trial.finish()


def race(
    commands: Mapping[str, Sequence[str]], seconds: float = 3, rounds: int = 1, timeout: float = 300
) -> list[dict[str, Observation]]:
    """For benchmarks: races any command lines that train with torch until they are killed, once a round.

    Their variables go in through `env A=1 ...`. A result's `value` is in samples a second, if its `status` is "ok".
    """
    arguments = [argument for argv in commands.values() for argument in argv]
    runner = Runner(Method(seconds=seconds), choose_protection((), arguments, os.environ))
    results = []
    for _ in range(rounds):
        order = runner.shuffler.sample(list(commands), len(commands))
        found = dict(runner.run({name: Command(tuple(commands[name]), os.environ) for name in order}, timeout))
        results.append({name: found[name] for name in commands})
    return results
