"""One node's part in a job: it starts and stops the ranks as its rendezvous process says."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from functools import partial

from cpulaunch._hook import EXIT_SOLO, FEATURE_PREFIX
from cpulaunch.cluster import messages, network
from cpulaunch.cluster.link import ENTRY, TICK_SECONDS, Clock, Link
from cpulaunch.cluster.messages import JobEnded, Rendezvous
from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.launch.execute import execute
from cpulaunch.launch.job import Job
from cpulaunch.launch.ranks import Failure, Ranks
from cpulaunch.launch.supervisor import LauncherKilled, Supervisor
from cpulaunch.process import signals
from cpulaunch.process.child import Command
from cpulaunch.process.ports import claim

# Beyond the timeouts that the rendezvous process keeps itself: importing torch from NFS can be slow.
_STARTUP_SECONDS = 120.0
_EXIT_SECONDS = 8.0  # for the rendezvous process to tell the other nodes how the job ended
_TORCH_LOG_VARIABLES = ("LOGLEVEL", "TORCH_CPP_LOG_LEVEL")


def run_node(job: Job, rendezvous: Rendezvous, supervisor: Supervisor) -> JobEnded:
    """For a launcher that was started on each node."""
    results: list[JobEnded] = []
    node = Node(supervisor, job, rendezvous, supervisor.say, results.append)
    supervisor.signal_job = node.signal
    try:
        supervisor.run_until(lambda: results)
    except LauncherKilled:
        node.tell_other_nodes()
        raise
    return results[0]


class Node:
    def __init__(
        self,
        supervisor: Supervisor,
        job: Job,
        rendezvous: Rendezvous,
        say: Callable[[str], None],
        on_end: Callable[[JobEnded], None],
    ) -> None:
        self._supervisor, self._job, self._rendezvous = supervisor, job, rendezvous
        self._say = (lambda _: None) if job.settings.quiet else say
        self._on_end: Callable[[JobEnded], None] | None = on_end
        self._clock, self._heard = Clock(), 0.0
        self._ranks: Ranks | None = None  # while they run
        self._ranks_status = 0
        self._in_round = False
        self._held_signals: list[int] = []
        self._leave_at: float | None = None
        self._result: JobEnded | None = None
        self._exit_seconds = 0.0
        self._port = claim(rendezvous.port) if rendezvous.node_rank == 0 else None
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = supervisor.start(_rendezvous_command(job, theirs.fileno()), lambda _: self._leave())
        self._link = Link(ours)
        self._link.send(messages.Join(rendezvous, len(job.plan.ranks), job.settings.role, job.settings.max_restarts))
        self._link.listen(partial(supervisor.post, self._take))
        supervisor.call_every(TICK_SECONDS, self._check_deadlines)

    def signal(self, number: int) -> None:
        if self._ranks:
            self._ranks.scripts.signal(number)
        if number in signals.STOP_OR_WARNING or number == signal.SIGKILL:
            self._link.send(messages.NoMoreRestarts())
        if number not in signals.STOP and number != signal.SIGKILL:
            self._held_signals += [number] if number in signals.STOP_OR_WARNING and not self._ranks else []
        elif self._ranks or self._in_round:
            # Other nodes may still be saving, and need this one's store. They too end within the grace time.
            patience = self._job.settings.grace + self._rendezvous.node_timeout
            self._leave_at = self._leave_at or self._clock.now() + patience
        else:
            self.end(JobEnded(128 + number))

    def kill(self) -> None:
        if self._ranks:
            self._ranks.scripts.signal(signal.SIGKILL)

    def end(self, result: JobEnded) -> None:
        if self._result is None:
            self._result = result
            self._stop_round()
            self._leave()

    def tell_other_nodes(self) -> None:
        """That the launcher has died. The rendezvous process does so when we hang up, and must live until then."""
        self._exit_seconds = _EXIT_SECONDS
        self._link.hang_up()
        self._supervisor.run_until(lambda: self._process.code is not None, _EXIT_SECONDS)

    def _take(self, message: object) -> None:
        self._heard = self._clock.now()
        if isinstance(message, messages.StartRanks) and self._result is None:
            self._start_round(message)
        elif isinstance(message, messages.StopRanks):
            self._stop_round()
        elif isinstance(message, messages.Notice):
            self._say(message.text)
        elif isinstance(message, JobEnded):
            self._exit_seconds = _EXIT_SECONDS
            self.end(message)
        elif isinstance(message, messages.Closed):
            self.end(
                JobEnded(1, f"the rendezvous process on {self._rendezvous.name} died; LOGLEVEL=INFO shows its log")
            )

    def _start_round(self, start: messages.StartRanks) -> None:
        if self._leave_at is not None:  # told to stop while the last round was ending
            self.end(JobEnded(self._ranks_status))
            return
        job, group = self._job, start.group
        variables = network.interface_variables(start.own_address, {**job.environ, **dict(job.settings.env)})
        job = job.with_env({**variables, "TORCHELASTIC_USE_AGENT_STORE": "True"})
        self._say(f"{counted(group.size, 'rank')} on {counted(group.nodes, 'node')}")
        self._in_round = True
        try:
            self._ranks = Ranks(self._supervisor, job, group, group.restart_count, self._failed, self._ranks_ended)
        except UserError as error:
            self._link.send(messages.RanksFailed(error.status, str(error), final=True))
            self._ranks_ended(error.status)
        while self._ranks and self._held_signals:
            self._ranks.scripts.signal(self._held_signals.pop(0))

    def _stop_round(self) -> None:
        self._in_round = False
        if self._ranks:
            self._ranks.abort()

    def _failed(self, failure: Failure) -> None:
        final = failure.status == EXIT_SOLO
        failed = messages.RanksFailed(failure.status, failure.summary, failure.lost_a_peer, final, failure.expected)
        self._link.send(failed)

    def _ranks_ended(self, status: int) -> None:
        self._ranks, self._ranks_status = None, status
        self._link.send(messages.RanksEnded(status))
        if not self._in_round:
            self._heard = self._clock.now()
        self._leave()

    def _check_deadlines(self) -> None:
        now, rendezvous = self._clock.now(), self._rendezvous
        silence, timeout = now - self._heard, rendezvous.node_timeout
        master = f"the master at {rendezvous.host}:{rendezvous.port}"
        if self._in_round and silence > timeout:
            self.end(JobEnded(1, f"{master} has not answered for {timeout:g} s: it is down or cut off"))
        elif not self._ranks and silence > 2 * rendezvous.join_timeout + _STARTUP_SECONDS:
            self.end(JobEnded(1, f"the rendezvous with {master} hangs; check the network, and start again"))
        elif not self._ranks and self._leave_at is not None and now > self._leave_at:
            self.end(JobEnded(self._ranks_status))

    def _leave(self) -> None:
        """Once the result is known, and first the ranks and then the rendezvous process have ended."""
        if self._result is None or self._ranks:
            return
        if self._process.code is None:
            self._supervisor.call_later(self._exit_seconds, partial(self._supervisor.kill, self._process))
        elif on_end := self._on_end:
            self._on_end = None
            on_end(self._result)


def _rendezvous_command(job: Job, link: int) -> Command:
    environ = {name: value for name, value in job.environ.items() if not name.startswith(FEATURE_PREFIX)}
    # The ranks get a fresh store each round, so torch need not keep one of its own for them.
    environ.update(job.settings.env, OMP_NUM_THREADS="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    log = 2 if any(name in environ for name in _TORCH_LOG_VARIABLES) else None
    run = partial(execute, [job.python, ENTRY, "rendezvous"], environ)
    # Schedulers signal every process, and the store must outlast a save.
    return Command("the rendezvous process", run, (link, None, log), blocks_signals=True)
