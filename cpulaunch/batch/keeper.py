"""Watches the clock and the scheduler while the job runs, and decides whether it runs again."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from cpulaunch.batch.chain import Chain, Link
from cpulaunch.batch.child import Child
from cpulaunch.console import say
from cpulaunch.process.commands import CommandFailed
from cpulaunch.schedulers.base import (
    REQUEUE_STATUS,
    UNFINISHED,
    Handover,
    Scheduler,
    Stop,
    signal_numbers,
)

RECHECK_SECONDS = 60  # a limit can be raised, and preemption lowers it
_MAX_RESERVE_SECONDS = 30
_DEADLINE_DOUBT_SECONDS = 2
_SIGNAL_ROUND_SECONDS = 0.2  # a scheduler signals a job's processes one by one
_KILL_WAIT_SECONDS = 60


class Policy(NamedTuple):
    limit: int  # of requeues
    margin: float
    warning: int
    own_deadline: float = math.inf
    rank: int = 0  # where each rank has its own cpulaunch, only the first requeues
    quiet: bool = False

    @property
    def reserve(self) -> float:
        """The end of the margin, which is ours: to stop a script that goes on, and to requeue."""
        return min(_MAX_RESERVE_SECONDS, self.margin / 4)

    @property
    def time_to_save(self) -> float:
        return self.margin - self.reserve


class Keeper:
    def __init__(self, scheduler: Scheduler, chain: Chain, link: Link, policy: Policy, deadline: float) -> None:
        self._scheduler, self._chain, self._link, self._policy = scheduler, chain, link, policy
        self._deadline = deadline
        self._stops = signal_numbers("SIGTERM", "SIGINT", "SIGHUP", *scheduler.kill_notices)
        self._warnings = (signal_numbers(*scheduler.warnings) | {policy.warning}) - self._stops
        self._warned = False
        self._stop: Stop | None = None
        self._recheck_at = time.monotonic() + RECHECK_SECONDS
        self._last_call_at = self._kill_at = math.inf
        self._handover: Handover | None = None
        self._settled = False

    def run(self, job: Callable[[], int]) -> int:
        self._child = child = Child(job, self._stops | self._warnings | {signal.SIGUSR1, signal.SIGUSR2})
        while True:
            if child.has_ended(stopping=self._warned or self._stop is not None):
                # The job may have died of a signal that is still on its way here.
                late = child.signals_within(_SIGNAL_ROUND_SECONDS)
                for number in late:
                    self._on_signal(number)
                if child.has_ended(stopping=self._warned or self._stop is not None):
                    return self._conclude(child.status or 0)
            received = child.next_signal(self._next_moment() - time.monotonic())
            if received is not None:
                self._on_signal(received)
            self._on_time()

    def _tell(self, text: str) -> None:
        if not self._policy.quiet and self._policy.rank == 0:
            say(text)

    def _next_moment(self) -> float:
        warn_at = math.inf if self._warned or self._stop else self._deadline - self._policy.margin
        return min(warn_at, self._recheck_at, self._last_call_at, self._kill_at)

    def _on_time(self) -> None:
        now = time.monotonic()
        if now < self._next_moment():
            return
        self._recheck_at = now + RECHECK_SECONDS
        if now >= self._kill_at:
            self._kill_at = math.inf
            self._child.kill_all()
        elif now >= self._last_call_at:
            self._last_call()
        elif not self._warned and self._stop is None:
            self._check_deadline()

    def _check_deadline(self) -> None:
        due = time.monotonic() >= self._deadline - self._policy.margin
        # A thousand ranks must not each ask the scheduler every minute.
        left = self._scheduler.time_left() if due or self._policy.rank == 0 else None
        if left is not None and abs(time.monotonic() + left - self._deadline) > _DEADLINE_DOUBT_SECONDS:
            self._deadline = min(time.monotonic() + left, self._policy.own_deadline)
        left = self._deadline - time.monotonic()
        if left <= self._policy.margin:
            self._warn(f"{max(left, 0):.0f} s of walltime left")

    def _warn(self, reason: str) -> None:
        if self._warned:
            return
        self._warned = True
        now = time.monotonic()
        # LSF warns only as the limit passes, and kills much later.
        end = min(now + self._policy.margin, self._deadline if self._deadline > now else math.inf)
        self._last_call_at = end - min(self._policy.reserve, (end - now) / 2)
        self._tell(f"{reason}: sending {signal.Signals(self._policy.warning).name} to the script")
        self._child.send(self._policy.warning)

    def _on_signal(self, number: int) -> None:
        if number in self._warnings:
            self._warn(f"got {signal.Signals(number).name}")
        elif number not in self._stops:
            self._child.send(number)
        elif self._stop is None and self._handover is None:
            # The job may have got this INT too, and the supervisor kills at a second one.
            self._on_stop(number if number == signal.SIGHUP else signal.SIGTERM)
        elif number == signal.SIGINT:
            self._child.send(number)

    def _on_stop(self, number: int) -> None:
        self._stop = self._scheduler.why_stopped()
        out_of_time = time.monotonic() >= self._deadline - min(_DEADLINE_DOUBT_SECONDS, self._policy.reserve)
        if out_of_time and self._stop is Stop.ITS_DECISION:
            self._stop = Stop.CUT_SHORT
        warns = self._stop is not Stop.CANCELLED and not self._warned
        if warns:
            self._warn(f"{self._scheduler.title} is ending the job")
        if not (warns and number == self._policy.warning):
            self._child.send(number)
        if self._stop is Stop.CUT_SHORT:
            self._settle()  # SIGKILL may come before the script has ended
        else:
            self._last_call_at = math.inf
            self._leave_link(self._scheduler.id)

    def _last_call(self) -> None:
        self._last_call_at = math.inf
        self._tell("the script is still running at the end of the margin: sending SIGTERM")
        self._child.send(signal.SIGTERM)
        if self._scheduler.needs_our_exit:
            self._kill_at = time.monotonic() + self._policy.reserve / 2
        else:
            self._settle()
            self._kill_at = time.monotonic() + self._policy.reserve + _KILL_WAIT_SECONDS

    def _conclude(self, status: int) -> int:
        if not self._warned and self._stop is None and self._policy.rank == 0 and self._scheduler.preempted():
            self._warned = True
        if not self._warned and self._stop is None:
            return self._final(status)
        self._child.kill_all()  # nothing of this run may meet the next
        if self._policy.rank != 0:
            return 0 if self._stop is None else status  # a failure would make mpirun end the first rank
        self._await_other_ranks()
        if self._chain.is_done():
            self._tell("the script declared itself done")
            return self._final(status)
        if self._stop not in (None, Stop.CUT_SHORT):
            return self._final(status)
        self._settle()
        if self._handover is None:
            return UNFINISHED
        if self._handover.ends_this_job and self._stop is None:
            # Wait for it: the job script's next lines are meant for a finished training.
            self._child.signals_within(min(_KILL_WAIT_SECONDS, self._policy.reserve))
        return self._handover.status

    def _await_other_ranks(self) -> None:
        while self._chain.others_present() and time.monotonic() < self._last_call_at < math.inf:
            for number in self._child.signals_within(_SIGNAL_ROUND_SECONDS):
                self._on_signal(number)

    def _final(self, status: int) -> int:
        if status == REQUEUE_STATUS and self._scheduler.needs_our_exit:
            say(f"{self._scheduler.title} would requeue on the script's status {status}; exiting with 1")
            return 1
        return status

    def _leave_link(self, job_id: str) -> bool:
        try:
            if self._policy.rank == 0:
                self._chain.leave(job_id, self._link._replace(ranks=self._chain.world_size()))
        except OSError as error:
            say(f"cannot record this run for the next: {error}")
            return False
        return True

    def _settle(self) -> None:
        """Requeue, at most once."""
        if self._settled or self._policy.rank != 0 or self._chain.is_done():
            return
        self._settled = True
        count, limit = self._link.restarts, self._policy.limit
        if count > limit:
            say(f"the script is unfinished, and --requeue {limit} is used up; submit the job again to go on")
            return
        # Where only the record counts the runs, a chain without it would never end.
        if not self._leave_link(self._scheduler.id) and self._scheduler.needs_our_exit:
            return
        try:
            self._handover = self._scheduler.requeue(count)
        except CommandFailed as error:
            # No second try: a submission whose answer was lost may have been taken.
            say(f"the job was not requeued: {error}; submit it again to go on")
            return
        if self._handover.next_id != self._scheduler.id:
            self._leave_link(self._handover.next_id)
        self._tell(f"requeued as job {self._handover.next_id} (restart {count} of {limit})")
