"""One node's part in a job: between the rendezvous process, the ranks and, in a fan-out, the head."""

from __future__ import annotations

import contextlib
import signal
import subprocess

from cpulaunch._hook import FEATURE_PREFIX
from cpulaunch.cluster import messages, network
from cpulaunch.cluster.crew import Crew
from cpulaunch.cluster.link import STOP_SIGNALS, Clock, Inbox, Link, start_helper
from cpulaunch.cluster.messages import Meeting, Verdict
from cpulaunch.console import say
from cpulaunch.formatting import counted
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import ABORT
from cpulaunch.model import RankGroup

# Beyond the timeouts that the rendezvous process keeps itself: importing torch from NFS can be slow.
STARTUP_SECONDS = 120.0
FAREWELL_SECONDS = 8.0
_TORCH_LOG_VARIABLES = ("LOGLEVEL", "TORCH_CPP_LOG_LEVEL")


class Node:
    def __init__(self, job: Job, meeting: Meeting, inbox: Inbox, head: Link | None = None) -> None:
        self._job, self._meeting, self._inbox, self._head = job, meeting, inbox, head
        self._clock = Clock()
        self._head_heard = 0.0
        self._crew: Crew | None = None
        self._ranks_status: int | None = None  # of the round in progress, once this node's ranks have ended
        self._in_round = False
        self._failure_reported = False
        self._held_signals: list[int] = []
        self._leave_at: float | None = None
        self._verdict: Verdict | None = None
        self._farewell = 0.0
        self._process, self._rendezvous = _start_rendezvous(job, inbox)
        self._rendezvous_heard = 0.0

    def run(self) -> Verdict:
        settings = self._job.settings
        self._rendezvous.send(
            messages.Join(self._meeting, len(self._job.plan.ranks), settings.role, settings.max_restarts)
        )
        for note in self._job.plan.notes:
            if note.warning and self._head:  # otherwise the command line has printed it
                self._say(note.text)
        try:
            while self._verdict is None or self._crew:
                self._take(*self._inbox.get())
                self._check_deadlines()
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(self._farewell)
            self._process.kill()
            self._process.wait()
        return self._verdict

    def _take(self, sender: object, message: object) -> None:
        if isinstance(message, messages.Signal) and sender is None and self._head:
            self._head.send(message)  # it comes back, once, for every node
        elif isinstance(message, messages.Signal):
            self._signal(message.number)
        elif sender is self._rendezvous:
            self._take_from_rendezvous(message)
        elif self._crew and sender is self._crew.link:
            self._take_from_crew(self._crew, message)
        elif self._head and sender is self._head:
            self._head_heard = self._clock.now()
            if isinstance(message, Verdict):
                self._end(message)
            elif isinstance(message, messages.Closed):
                if self._crew:
                    self._crew.order(signal.SIGKILL)  # as on one node, when the launcher is killed
                self._end(Verdict(1))

    def _take_from_rendezvous(self, message: object) -> None:
        self._rendezvous_heard = self._clock.now()
        if isinstance(message, messages.StartRanks) and self._verdict is None:
            self._start_ranks(message)
        elif isinstance(message, messages.StopRanks):
            self._in_round = False
            self._abort_ranks()
        elif isinstance(message, messages.Notice):
            self._say(message.text)
        elif isinstance(message, Verdict):
            self._farewell = FAREWELL_SECONDS
            self._end(message)
        elif isinstance(message, messages.Closed):
            self._end(Verdict(1, f"the rendezvous process on {self._meeting.name} died; LOGLEVEL=INFO shows its log"))

    def _take_from_crew(self, crew: Crew, message: object) -> None:
        if isinstance(message, messages.RanksFailed):
            self._report_failure(message)
        elif isinstance(message, messages.RanksEnded):
            self._ranks_status = message.status
        elif isinstance(message, messages.Closed):
            own_status, self._crew = crew.reap(), None
            crew.link.close()
            status = self._ranks_status = (own_status or 1) if self._ranks_status is None else self._ranks_status
            if status and self._in_round:
                self._report_failure(messages.RanksFailed(status, f"the ranks ended with status {status}"))
            self._rendezvous.send(messages.RanksEnded(status))
            if not self._in_round:
                self._rendezvous_heard = self._clock.now()

    def _report_failure(self, failure: messages.RanksFailed) -> None:
        if not self._failure_reported:
            self._failure_reported = True
            self._rendezvous.send(failure)

    def _start_ranks(self, start: messages.StartRanks) -> None:
        if self._leave_at is not None:  # told to stop while the last round was ending
            self._end(Verdict(self._ranks_status or 0))
            return
        job, meeting = self._job, self._meeting
        theirs = {**job.environ, **dict(job.settings.env)}
        variables = network.interface_variables(start.own_address, theirs)
        world = RankGroup(
            master_addr=start.master_addr,
            master_port=start.master_port,
            size=start.world_size,
            first_rank=start.first_rank,
            node_rank=start.node_rank,
            nodes=start.nodes,
            restart_count=start.restart_count,
            run_id=meeting.run_id,
        )
        self._say(f"{counted(world.size, 'rank')} on {counted(world.nodes, 'node')}")
        self._crew = Crew(job.with_env({**variables, "TORCHELASTIC_USE_AGENT_STORE": "True"}), world, self._inbox)
        self._in_round, self._failure_reported, self._ranks_status = True, False, None
        while self._held_signals:
            self._crew.order(self._held_signals.pop(0))

    def _signal(self, number: int) -> None:
        self._rendezvous.send(messages.NoMoreRestarts())
        if self._crew:
            self._crew.order(number)
        if number in STOP_SIGNALS and (self._crew or self._in_round):
            # Other nodes may still be saving, and need this one's store. They too end within the grace time.
            patience = self._job.settings.grace + self._meeting.node_timeout
            self._leave_at = self._leave_at or self._clock.now() + patience
        elif number in STOP_SIGNALS:
            self._end(Verdict(128 + number))
        elif not self._crew:
            self._held_signals.append(number)

    def _check_deadlines(self) -> None:
        now, meeting = self._clock.now(), self._meeting
        silence = now - self._rendezvous_heard
        master = f"the master at {meeting.host}:{meeting.port}"
        if self._head and now - self._head_heard > meeting.node_timeout:
            self._end(Verdict(1, f"{meeting.name} lost the first launcher"))
        elif self._in_round and silence > meeting.node_timeout:
            self._end(Verdict(1, f"{master} has not answered for {meeting.node_timeout:g} s: it is down or cut off"))
        elif not self._crew and silence > 2 * meeting.join_timeout + STARTUP_SECONDS:
            self._end(Verdict(1, f"the rendezvous with {master} hangs; check the network, and start again"))
        elif self._leave_at is not None and now > self._leave_at and not self._crew:
            self._end(Verdict(self._ranks_status or 0))

    def _end(self, verdict: Verdict) -> None:
        if self._verdict is None:
            self._verdict, self._in_round = verdict, False
            self._abort_ranks()

    def _abort_ranks(self) -> None:
        if self._crew:
            self._crew.order(ABORT)

    def _say(self, text: str) -> None:
        if self._job.settings.quiet:
            return
        if self._head:
            self._head.send(messages.Notice(text))  # which prints what several nodes say only once
        else:
            say(text)


def _start_rendezvous(job: Job, inbox: Inbox) -> tuple[subprocess.Popen[bytes], Link]:
    environ = {name: value for name, value in job.environ.items() if not name.startswith(FEATURE_PREFIX)}
    # The ranks get a fresh store each round, so torch need not keep one of its own for them.
    environ.update(job.settings.env, OMP_NUM_THREADS="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    log = None if any(name in environ for name in _TORCH_LOG_VARIABLES) else subprocess.DEVNULL
    null = subprocess.DEVNULL
    return start_helper(job.python, "elastic.process", inbox, environ, stdin=null, stdout=null, stderr=log)
