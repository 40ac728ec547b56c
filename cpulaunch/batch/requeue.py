"""--requeue as a part of the supervisor: warns before the walltime, and decides whether the job runs again."""

from __future__ import annotations

import math
import os
import signal
import time
import zlib
from collections.abc import Callable
from dataclasses import replace

from cpulaunch.batch.record import RESUME_JOB, Record, RecordFolder
from cpulaunch.cluster.layout import nodes_of
from cpulaunch.console import say
from cpulaunch.errors import UserError, explained, shown
from cpulaunch.formatting import clock, counted
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import SIGNAL_ROUND_SECONDS, Supervisor
from cpulaunch.process import signals, tree
from cpulaunch.process.commands import CommandFailed
from cpulaunch.schedulers.base import REQUEUE_STATUS, RESTART_COUNT, UNFINISHED, Handover, Scheduler, Stop
from cpulaunch.schedulers.registry import named
from cpulaunch.schedulers.request import default_margin
from cpulaunch.stopping import DONE_FILE

_RECHECK_SECONDS = 60  # a limit can be raised, and preemption lowers it
_MAX_RESERVE_SECONDS = 30
_DEADLINE_DOUBT_SECONDS = 2
_KILL_WAIT_SECONDS = 60
_MAX_FRUITLESS = 2
# The scheduler's commands hold up the supervisor's loop, so a signal to the script goes out first.
_DELIVERY_SECONDS = 1.5 * SIGNAL_ROUND_SECONDS


def requeueing(job: Job) -> Requeueing | None:
    settings, batch = job.settings, job.situation.batch
    if batch is None:
        if not settings.quiet:
            say("--requeue does nothing outside a batch job; `cpulaunch batch` writes and submits one")
        return None
    if settings.job_script and not os.path.isfile(settings.job_script):
        raise UserError(f"--job-script: no such file: {shown(settings.job_script, 200)}; check the path")
    scheduler = named(batch.scheduler)(batch.job_id, job.environ, settings.job_script)
    resumed = {**job.environ, **dict(settings.env)}.get(RESUME_JOB, "").strip()
    records = RecordFolder(scheduler, job.environ, resumed)
    if os.environ.get(DONE_FILE) == str(records.done_file):
        return None  # an outer cpulaunch requeues this job already
    if records.restarts == 0 and not resumed:
        records.disown_checkpoints()
    elif records.restarts == 0 and not records.has_checkpoints():
        raise UserError(f"{RESUME_JOB}: job {shown(resumed)} has left no checkpoint; correct the id, or unset it")
    return Requeueing(_with_earlier_rank_count(job, records.previous), scheduler, records)


def _script(job: Job) -> str:
    return job.target.name if job.target else ""


def _with_earlier_rank_count(job: Job, previous: Record) -> Job:
    """Another count would be another global batch size."""
    ranks = previous.ranks
    if not ranks or not job.settings.ddp or job.situation.outer or previous.script != _script(job):
        return job
    nodes = len(nodes_of(job)) or 1
    per_node, left_over = divmod(ranks, nodes)
    began = f"the {counted(ranks, 'rank')} that this job began with"
    if left_over:
        say(f"{nodes} nodes cannot share {began} evenly; the global batch size may change")
        return job
    if per_node != len(job.plan.ranks):
        say(f"keeping {began}")
    elif nodes == 1:
        return job
    return job.replanned(ddp=per_node)


class Requeueing:
    def __init__(self, job: Job, scheduler: Scheduler, records: RecordFolder) -> None:
        settings, outer = job.settings, job.situation.outer
        self._scheduler, self._records = scheduler, records
        self._next = Record(records.restarts + 1, _script(job), 0, records.chain, records.previous.fruitless)
        self._launch = f"{zlib.crc32(ascii(job.target and job.target.words).encode()):08x}"
        self._limit, self._quiet = settings.requeue or 0, settings.quiet
        self._rank = outer.rank if outer else 0  # where each rank has its own cpulaunch, only the first requeues
        self._plan_the_margin(settings.walltime or math.inf, settings.margin)
        (self._warning,) = signals.named("SIG" + settings.warn_signal)
        self._stops = signals.STOP | signals.named(*scheduler.kill_notices)
        self._warnings = (signals.named(*scheduler.warnings) | {self._warning}) - self._stops
        self._stop: Stop | None = None
        self._handover: Handover | None = None
        self._warned = self._has_tried_requeue = self._has_ended = self._has_told_unsaved = False
        self._last_call_at = math.inf
        self.job = self._prepared(job)
        # Even where the job script has ignored them, to save its shell.
        signals.survive((self._warnings | self._stops) - {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT})
        if self._rank == 0:
            self._announce()
        else:
            try:
                records.presence(self._rank).touch()
            except OSError as error:
                say(f"the requeue will not wait for rank {self._rank} to save: {explained(error)}")

    def _plan_the_margin(self, walltime: float, margin: float | None) -> None:
        told, now = self._scheduler.time_left(), time.monotonic()
        left = min(walltime, math.inf if told is None else told)
        self._own_deadline, self._deadline = now + walltime, now + left
        self._margin = margin or default_margin(None if left == math.inf else left)
        if self._margin >= left:
            # A warning at once would use up every restart without a step of training.
            self._margin = max(left / 2, 1)
            say(
                f"--margin is longer than the {clock(max(left, 0))} that this job has left; using {clock(self._margin)}"
            )
        # The end of the margin is ours: to stop a script that goes on, and to requeue.
        self._reserve = min(_MAX_RESERVE_SECONDS, self._margin / 4)

    def _prepared(self, job: Job) -> Job:
        records = self._records
        config = {
            "warning": self._warning,
            "stop_signals": sorted((self._stops - {signal.SIGINT, signal.SIGQUIT}) | self._warnings | {self._warning}),
            "time_to_save": self._margin - self._reserve,
            "world_file": str(records.world_file),
            "work": {"saved": str(records.saved_file), "unsaved": str(records.unsaved_file)},
            "chain": {"folder": str(records.checkpoints), "run": records.run_name, "launch": self._launch},
        }
        # A rank that has died of the warning must not cut another's save short.
        job = replace(job, settings=replace(job.settings, grace=max(job.settings.grace, self._margin)))
        variables = {RESTART_COUNT: str(records.restarts), DONE_FILE: str(records.done_file)}
        return job.with_hook("walltime", config).with_env(variables)

    def _announce(self) -> None:
        obstacle, restarts = self._scheduler.obstacle(), self._records.restarts
        if obstacle and restarts < self._limit:
            say(f"this job cannot be requeued: {obstacle}")
        if self._deadline == math.inf:
            say(f"{self._scheduler.title} tells of no time limit, so no warning is timed; give it with --walltime")
        elif not self._quiet:
            warn_in = clock(max(self._deadline - self._margin - time.monotonic(), 0))
            say(f"restart {restarts} of at most {self._limit}; the walltime warning comes in {warn_in}")

    def run(self, supervisor: Supervisor, inner: Callable[[], int]) -> int:
        self._supervisor = supervisor
        supervisor.on_signal = self._on_signal
        self._check_later()
        try:
            status = signals.shell_status(inner())
        except UserError as error:
            supervisor.say(str(error))
            status = error.status
        self._has_ended = True
        # The job may have died of a signal that is still on its way here.
        supervisor.run_until(lambda: False, SIGNAL_ROUND_SECONDS)
        return self._conclude(status)

    def clean_up(self) -> None:
        if self._rank == 0:
            self._records.tidy()
        else:
            self._records.presence(self._rank).unlink(missing_ok=True)

    def _tell(self, text: str) -> None:
        if not self._quiet and self._rank == 0:
            self._supervisor.say(text)

    def _check_later(self) -> None:
        seconds = min(self._deadline - self._margin - time.monotonic(), _RECHECK_SECONDS)
        self._supervisor.call_later(seconds, self._check_deadline)

    def _check_deadline(self) -> None:
        if self._warned or self._stop or self._has_ended:
            return
        due = time.monotonic() >= self._deadline - self._margin
        # A thousand ranks must not each ask the scheduler every minute.
        left = self._scheduler.time_left() if due or self._rank == 0 else None
        if left is not None and abs(time.monotonic() + left - self._deadline) > _DEADLINE_DOUBT_SECONDS:
            self._deadline = min(time.monotonic() + left, self._own_deadline)
        left = self._deadline - time.monotonic()
        if left <= self._margin:
            self._warn(f"{max(left, 0):.0f} s of walltime left")
        else:
            self._check_later()

    def _warn(self, reason: str) -> None:
        if self._warned:
            return
        self._warned = True
        now = time.monotonic()
        # LSF warns only as the limit passes, and kills much later.
        end = min(now + self._margin, self._deadline if self._deadline > now else math.inf)
        self._last_call_at = end - min(self._reserve, (end - now) / 2)
        self._supervisor.call_later(self._last_call_at - now, self._last_call)
        self._tell(f"{reason}: sending {signal.Signals(self._warning).name} to the script")
        self._supervisor.signal_job(self._warning)

    def _on_signal(self, number: int) -> None:
        if number in self._warnings:
            self._warn(f"got {signal.Signals(number).name}")
        elif number in self._stops and self._stop is None and self._handover is None:
            # The job may have had this INT too, and a second one kills.
            self._on_stop(number if number in (signal.SIGHUP, signal.SIGQUIT) else signal.SIGTERM)
        elif number not in self._stops or number in (signal.SIGINT, signal.SIGQUIT):
            self._supervisor.signal_job(number)

    def _on_stop(self, number: int) -> None:
        # No scheduler sends QUIT: it is the user's.
        self._stop = Stop.CANCELLED if number == signal.SIGQUIT else self._scheduler.why_stopped()
        out_of_time = time.monotonic() >= self._deadline - min(_DEADLINE_DOUBT_SECONDS, self._reserve)
        if out_of_time and self._stop is Stop.ITS_DECISION:
            self._stop = Stop.CUT_SHORT
        warns = self._stop is not Stop.CANCELLED and not self._warned
        if warns:
            self._warn(f"{self._scheduler.title} is ending the job")
        if not (warns and number == self._warning):
            self._supervisor.signal_job(number)
        if self._stop is Stop.CUT_SHORT:
            self._supervisor.call_later(_DELIVERY_SECONDS, self._requeue)  # KILL may come before the script's end
        else:
            self._last_call_at = math.inf
            self._write_record(self._scheduler.id)

    def _last_call(self) -> None:
        if self._has_ended or self._last_call_at == math.inf:
            return
        self._last_call_at = math.inf
        self._tell("the script is still running at the end of the margin: sending SIGTERM")
        self._supervisor.signal_job(signal.SIGTERM)
        kill_in = self._reserve / 2
        if not self._scheduler.needs_our_exit:
            self._supervisor.call_later(_DELIVERY_SECONDS, self._requeue)
            kill_in = self._reserve + _KILL_WAIT_SECONDS
        self._supervisor.call_later(kill_in, lambda: self._supervisor.signal_job(signal.SIGKILL))

    def _conclude(self, status: int) -> int:
        supervisor = self._supervisor
        if not self._warned and self._stop is None and not (self._rank == 0 and self._scheduler.preempted()):
            return self._final(status, finished=True)
        self._warned = True
        tree.kill_descendants(sparing=supervisor.children)  # nothing of this run may meet the next
        if self._rank != 0:
            return 0 if self._stop is None else status  # a failure would make mpirun end the first rank
        while self._records.others_present() and time.monotonic() < self._last_call_at < math.inf:
            supervisor.run_until(lambda: False, SIGNAL_ROUND_SECONDS)
        if self._records.is_done():
            self._tell("the script declared itself done")
            return self._final(status, finished=True)
        self._tell_unsaved()
        if self._stop not in (None, Stop.CUT_SHORT):
            self._write_record(self._scheduler.id)  # again, now that the script has had its time to save
            return self._final(status)
        self._requeue()
        if self._handover is None:
            return UNFINISHED
        if self._handover.ends_this_job and self._stop is None:
            # Wait for that: the job script's next lines are meant for a finished training.
            before = supervisor.signalled_at
            supervisor.run_until(lambda: supervisor.signalled_at > before, min(_KILL_WAIT_SECONDS, self._reserve))
        return self._handover.status

    def _tell_unsaved(self) -> None:
        steps, seconds = self._records.unsaved()
        saved = self._records.has_saved()
        if not self._has_told_unsaved and (steps or saved is False):
            self._has_told_unsaved = True
            work = f"{counted(steps, 'step')} ({clock(seconds)})" if steps else clock(seconds)
            since = "since the last checkpoint" if saved else "as this run wrote no checkpoint"
            self._supervisor.say(f"not saved: {work} of work, {since}")

    def _final(self, status: int, finished: bool = False) -> int:
        if finished and status == 0 and self._rank == 0:
            self._records.delete_checkpoints(self._launch)
        if status == REQUEUE_STATUS and self._scheduler.needs_our_exit:
            self._supervisor.say(
                f"{self._scheduler.title} would requeue on the script's status {status}; exiting with 1"
            )
            return 1
        return status

    def _write_record(self, job_id: str) -> bool:
        try:
            if self._rank == 0:
                if self._records.has_saved():
                    self._next = self._next._replace(fruitless=0)
                self._records.write(job_id, self._next._replace(ranks=self._records.world_size()))
        except OSError as error:
            self._supervisor.say(f"cannot record this run for the next: {error}")
            return False
        return True

    def _is_fruitless(self) -> bool:
        """A run that was preempted may just not have reached its first checkpoint."""
        if self._records.has_saved() is not False:
            return False
        at_the_limit = time.monotonic() >= self._deadline - self._margin
        return at_the_limit or (self._stop is None and not self._scheduler.preempted())

    def _requeue(self) -> None:
        """At most once: a submission whose answer was lost may have been taken."""
        if self._has_tried_requeue or self._rank != 0 or self._records.is_done():
            return
        self._has_tried_requeue = True
        count, limit, tell = self._next.restarts, self._limit, self._supervisor.say
        self._tell_unsaved()
        if self._is_fruitless():
            self._next = self._next._replace(fruitless=self._next.fruitless + 1)
            if self._next.fruitless >= _MAX_FRUITLESS:
                tell(
                    f"not requeued: {_MAX_FRUITLESS} runs in a row have written nothing but logs, so the next would "
                    "do the same work again; make the script save a checkpoint and resume from it"
                )
                return
        how = f" with --env {RESUME_JOB}={self._records.chain}" * self._records.has_checkpoints()
        if count > limit:
            tell(f"the script is unfinished, and --requeue {limit} is used up; submit the job again{how} to go on")
            return
        # Where only the record counts the runs, a job without it would be requeued for ever.
        if not self._write_record(self._scheduler.id) and self._scheduler.needs_our_exit:
            return
        try:
            self._handover = self._scheduler.requeue(count)
        except CommandFailed as error:
            tell(f"the job was not requeued: {error}; submit it again{how} to go on")
            return
        if self._handover.next_id != self._scheduler.id:
            self._write_record(self._handover.next_id)
        self._tell(f"requeued as job {self._handover.next_id} (restart {count} of {limit})")
