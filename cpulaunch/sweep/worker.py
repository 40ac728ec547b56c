"""One node's part in a sweep: whenever a slot is free, it claims the next run and starts it there."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cpulaunch import cpulist
from cpulaunch.cluster.messages import JobEnded, Rendezvous
from cpulaunch.errors import UserError, explained
from cpulaunch.formatting import counted, size
from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job
from cpulaunch.launch.scripts import Script, Scripts
from cpulaunch.launch.supervisor import Supervisor
from cpulaunch.model import RankPlan
from cpulaunch.planner.slots import Slots
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from cpulaunch.process import signals, tree
from cpulaunch.process.child import Command, allow_children
from cpulaunch.process.output import Stream
from cpulaunch.schedulers.hosts import own_name
from cpulaunch.stopping import DONE_FILE
from cpulaunch.sweep import leftovers, outputs
from cpulaunch.sweep.claims import Claim
from cpulaunch.sweep.logs import Log, last_metric
from cpulaunch.sweep.memory import MemoryBudget, Usage
from cpulaunch.sweep.record import FAILED, OK, RUNNING, STOPPED, Entry, Record
from cpulaunch.sweep.spec import Sweep, in_slot
from cpulaunch.sweep.versions import Code

_TICK_SECONDS = 0.2
_POLL_SECONDS = 0.01
_LINGER_SECONDS = 1.0  # for a run's helpers, such as `tee`, to finish after it
_RETRIED_CLAIMS = 4  # in each tick; a thousand nodes may be waiting for the last runs


@dataclass
class _Running:
    run: int
    cores: int
    cpus: tuple[int, ...]
    log: Log
    claim: Claim
    held: contextlib.ExitStack  # the claims, the lock and the log
    usage: Usage
    began: float
    oom_kills: int
    had_company: bool = False
    evicted: bool = False


class Worker:
    """It has the methods of a cluster's Node, so that an agent can run it."""

    def __init__(
        self,
        sweep: Sweep,
        supervisor: Supervisor,
        job: Job,
        rendezvous: Rendezvous | None,
        say: Callable[[str], None],
        on_end: Callable[[JobEnded], None],
    ) -> None:
        self._sweep, self._supervisor, self._job, self._on_end = sweep, supervisor, job, on_end
        self._warn, self._say = say, (lambda _: None) if job.settings.quiet else say
        self._record = record = Record(sweep.folder)
        if not os.path.exists(record.path):
            raise UserError(f"{record.path} is missing; choose a --dir that all nodes share")
        record.refresh()
        self._scripts = Scripts(supervisor, job.settings.grace)
        self._running: dict[Script, _Running] = {}
        self._queue = deque(sweep.to_do)
        self._elsewhere: list[int] = []  # runs that another process holds
        self._failed_before = {run: record.runs[run].get("started") for run in sweep.to_do if self._has_failed(run)}
        self._memory_failures = Counter[int]()
        self._cgroups = Cgroups(Root())
        peaks = (record.runs[run].get("peak_bytes") for run in sweep.runs if record.status(run) == OK)
        self._memory = MemoryBudget(job.situation.grant.memory_limits, sweep.memory, filter(None, peaks))
        self._said: set[str] = set()
        self._has_started = self._has_ended = False
        self._result: JobEnded | None = None  # set to start no more
        at_once = max(self._memory.room([]), 1) if self._memory.is_known([]) else 0
        self._use(sweep.slots(job, len(sweep.to_do), at_once))
        supervisor.post(self._dispatch)
        supervisor.call_every(_TICK_SECONDS, self._tick)

    def signal(self, number: int) -> None:
        self._scripts.signal(number)

    def kill(self) -> None:
        if not self._has_ended:
            self.signal(signal.SIGKILL)

    def end(self, result: JobEnded) -> None:
        self._result = self._result or result
        self._scripts.signalled = True
        self._scripts.stop()

    def _use(self, slots: Slots) -> None:
        self._slots, self._jobs = slots, [in_slot(self._job, slots, index) for index in range(len(slots.cpus))]
        allow_children(len(slots.cpus))
        if self._queue:
            self._say(describe(slots, self._jobs[0]))
        for note in self._jobs[0].plan.notes:
            if note.warning and note.code != "several-sockets":
                self._say_once(note.text)

    def _has_failed(self, run: int) -> bool:
        return self._record.status(run) == FAILED

    def _is_settled(self, run: int) -> bool:
        """Also if it has failed under another sweep since we began."""
        failed_since = self._has_failed(run) and self._record.runs[run].get("started") != self._failed_before.get(run)
        return failed_since or self._sweep.is_settled(self._record, run)

    @property
    def _usages(self) -> list[Usage]:
        return [running.usage for running in self._running.values()]

    def _tick(self) -> None:
        self._memory.sample(self._usages)
        newest = list(self._running.items())[1:][-1:]
        for script, running in newest if newest and self._memory.is_running_out(self._usages) else ():
            running.evicted = True
            self._supervisor.kill(script.first)
        for script in [script for script, running in self._running.items() if running.claim.is_lost]:
            self._supervisor.kill(script.first)
        if self._elsewhere and not self._queue:
            held = [run for run in self._elsewhere if not self._is_settled(run)]
            self._queue, self._elsewhere = deque(held[:_RETRIED_CLAIMS]), held[_RETRIED_CLAIMS:]
            for run in self._queue:
                if self._record.runs[run].get("launch") not in (None, self._sweep.launch):
                    self._say_once("waiting for runs that another sweep has started", f", such as run {run}")
        self._dispatch()

    def _dispatch(self) -> None:
        try:
            while self._queue and not (self._result or self._scripts.signalled) and self._start_next():
                pass
        except (OSError, UserError) as error:
            self._give_up(error)
        waits = self._queue or not all(map(self._is_another_tasks, self._elsewhere))
        if not (self._running or self._has_ended) and (self._result or self._scripts.signalled or not waits):
            self._has_ended, self._result = True, self._result or JobEnded(0)  # a failed run ends no other node
            tree.kill_descendants(sparing=self._supervisor.children)
            self._on_end(self._result)

    def _is_another_tasks(self, run: int) -> bool:
        """A task must not keep its allocation idle while the others of its array finish."""
        sweep, entry = self._sweep, self._record.runs[run]
        return bool(sweep.task and entry.get("launch") == sweep.launch and entry.get("task") != sweep.task[0])

    def _give_up(self, error: OSError | UserError) -> None:
        self._result = self._result or JobEnded(1, f"no more runs were started: {explained(error)}")

    def _start_next(self) -> bool:
        """Whether the queue has moved."""
        run = self._queue[0]
        if not self._is_settled(run):
            if self._free_slot() is None or not self._fits(run):
                return False
            with contextlib.ExitStack() as stack:
                claimed = self._record.claim(run, stack)
                self._record.refresh()
                if claimed is None:
                    self._elsewhere.append(run)
                elif not self._is_settled(run):
                    outputs.reserve(self._sweep, self._record, run, stack)
                    self._start(run, self._free_slot() or 0, *claimed, stack)
        self._queue.popleft()
        return True

    def _free_slot(self) -> int | None:
        """Runs may still hold smaller slots, from before memory was found to be short."""
        slots, running = self._slots, self._running.values()
        if sum(one.cores for one in running) > (len(slots.cpus) - 1) * slots.cores:
            return None
        busy = {cpu for one in running for cpu in one.cpus}
        return next((index for index, cpus in enumerate(slots.cpus) if busy.isdisjoint(cpus or ())), None)

    def _fits(self, run: int) -> bool:
        memory, usages = self._memory, self._usages
        # One that has run out of memory twice gets the node to itself.
        if any(self._memory_failures[one] > 1 for one in (run, *(other.run for other in self._running.values()))):
            return not usages
        if not usages or memory.room(usages):
            return True
        if not memory.is_known(usages):
            self._say_once("holding runs back until the first show how much memory they need; see --memory-per-run")
        elif self._say_once("holding runs back for lack of memory", f": each needs {size(memory.need(usages))}"):
            slots = self._sweep.slots(self._job, len(self._queue), at_once=len(usages))
            if slots.cores > self._slots.cores:
                self._use(slots)
        return False

    def _say_once(self, text: str, detail: str = "") -> bool:
        if is_new := text not in self._said:
            self._said.add(text)
            self._say(text + detail)
        return is_new

    def _start(self, run: int, slot: int, claim: Claim, lock: int, stack: contextlib.ExitStack) -> None:
        job, command = self._jobs[slot], self._sweep.command(run)
        rank = job.plan.ranks[0]
        rank = replace(rank, argv=(*rank.argv[: len(rank.argv) - len(command.args)], *command.args))
        variables = {
            "PYTHONUNBUFFERED": job.environ.get("PYTHONUNBUFFERED", "1"),
            "CPULAUNCH_RUN": str(run),
            DONE_FILE: self._done_file(run),
            **{name: value for name, value in command.env if (name, value) not in self._sweep.template.env},
        }
        if "run_dir" in self._sweep.template.braced().keys() - self._sweep.runs[run].keys():
            os.makedirs(self._sweep.run_dir(run), exist_ok=True)
        log = stack.enter_context(Log(self._record.log(run)))
        self._record_start(run, rank, log)
        start = partial(_execute_run, run, lock, rank, job.environment(rank, variables), self._has_started)
        self._has_started = True  # the checks of the first run's launch hold for all
        kills = self._oom_kills()
        script = self._scripts.start(Command(f"run {run}", start, (None, Stream(None, log=log), 1)), self._ended)
        cores, cpus, usage = self._slots.cores, self._slots.cpus[slot] or (), Usage(script.first.pid)
        self._running[script] = _Running(run, cores, cpus, log, claim, stack.pop_all(), usage, time.monotonic(), kills)
        for running in self._running.values():
            running.had_company |= len(self._running) > 1

    def _record_start(self, run: int, rank: RankPlan, log: Log) -> None:
        sweep, record, job = self._sweep, self._record, self._job
        assert job.target
        version, before = Code(job.target, job.environ).version(sweep.inputs(run)), record.runs[run]
        # An unfinished run may go on from a checkpoint of the code that it began with.
        began_with = record.status(run) in (STOPPED, RUNNING) and (before.get("began_with") or before.get("code"))
        entry: Entry = {"run": run, "status": RUNNING, "launch": sweep.launch, "started": time.time()}
        entry.update(
            host=own_name(job.environ), cpus=cpulist.render(rank.share.cpus), task=sweep.task and sweep.task[0]
        )
        entry.update(code=version.id, began_with=began_with if began_with and began_with != version.id else None)
        entry.update(place=record.place(), log_start=log.whole_from)
        entry.update(exit_status=None, seconds=None, pattern=None)  # those of an earlier attempt
        files = [] if version.id in record.versions else [{"code": version.id, "files": version.files}]
        record.update_all([*files, entry])

    def _oom_kills(self) -> int:
        return self._cgroups.oom_kills() or 0

    def _done_file(self, run: int) -> str:
        return os.path.abspath(self._record.log(run).removesuffix(".log") + ".done")

    def _ended(self, script: Script) -> None:
        running = self._running[script]
        run, exit_status, peak = running.run, signals.shell_status(script.code), running.usage.peak
        status = FAILED if exit_status else OK
        # A script that saves on a signal exits with 0 too, and is unfinished unless it says otherwise.
        was_signalled = self._scripts.signalled and (script.signalled or exit_status)
        if was_signalled or self._supervisor.detector.pending() & signals.STOP_OR_WARNING:
            status = OK if status == OK and os.path.exists(self._done_file(run)) else STOPPED
        elif exit_status and (running.evicted or self._oom_kills() > running.oom_kills):
            outcome = "it will start again" if running.had_company else "it does not fit even alone"
            self._say(f"run {run} was killed for lack of memory; {outcome}")
            if running.had_company:
                status = STOPPED
                self._memory_failures[run] += 1
                self._queue.append(run)
        if status != FAILED:
            self._memory.peaks.append(peak)
        seconds = round(time.monotonic() - running.began, 3)
        fields: Entry = {"status": status, "exit_status": exit_status, "seconds": seconds, "peak_bytes": peak}
        self._clear_slot(script, fields, time.monotonic() + _LINGER_SECONDS)

    def _clear_slot(self, script: Script, fields: Entry, deadline: float) -> None:
        """What a run has left behind would share the next run's cores."""
        running, supervisor = self._running[script], self._supervisor
        find = partial(leftovers.of_run, running.run, script.first.pid, supervisor.children)
        if time.monotonic() < deadline and (find() or not running.log.closed):
            supervisor.call_later(_POLL_SECONDS, partial(self._clear_slot, script, fields, deadline))
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(script.first.pid, signal.SIGKILL)
        while time.monotonic() < deadline + _LINGER_SECONDS and (left := find()):  # one may fork meanwhile
            tree.send(left, signal.SIGKILL)
        supervisor.output.drain(script.first.streams, close=True)
        del self._running[script]
        try:
            with running.held:
                if running.claim.is_ours():
                    self._record_end(running.run, running.log, fields)
                else:
                    self._warn(f"run {running.run} has been taken over elsewhere while this node was silent")
                    self._elsewhere.append(running.run)
        except OSError as error:
            self._give_up(error)
        supervisor.post(self._dispatch)

    def _record_end(self, run: int, log: Log, fields: Entry) -> None:
        fields.update(log_start=log.whole_from, pattern=None)
        if pattern := self._sweep.metric:
            metric = last_metric(self._record.log(run), pattern, log.whole_from).value
            fields.update(metric=metric, pattern=pattern.pattern)
            if log.error and metric is None and fields["status"] == OK:
                fields["status"] = STOPPED
                self._warn(f"run {run} counts as unfinished, since its log lacks the end: {log.error.strerror}")
                self._give_up(log.error)
        self._record.update(run, **fields)
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._done_file(run))


def describe(slots: Slots, job: Job) -> str:
    """`job` is planned for one of them."""
    accelerations = [note.text for note in job.plan.notes if note.code == "accelerations"]
    cores = counted(slots.cores, "core") + ("" if slots.cpus[0] else ", not pinned")
    parts = [f"{counted(len(slots.cpus), 'slot')} of {cores} ({slots.reason})", f"{job.plan.allocator} allocator"]
    return ", ".join(parts + accelerations + ([f"profile {job.profile}"] if job.profile else []))


def _execute_run(run: int, lock: int, rank: RankPlan, environ: dict[str, str], quiet: bool) -> None:
    os.set_inheritable(lock, True)
    leftovers.mark(run)
    execute(rank.argv, environ, rank, quiet)
