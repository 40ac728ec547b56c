"""torch's elastic agent, with its workers started and stopped by the launcher."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from cpulaunch.cluster import messages
from cpulaunch.cluster.elastic.ledger import Failure, Ledger, Member
from cpulaunch.cluster.elastic.store import Venue, open_server
from cpulaunch.cluster.link import TICK_SECONDS, Inbox, Link
from cpulaunch.cluster.network import is_loopback

# torch sleeps this long between looks at the workers; `_monitor_workers` does the real waiting.
MONITOR_INTERVAL = 0.001
# A rank that fails closes its connections first and exits last, so its peers can die before it does.
CAUSE_SECONDS = 5.0
# Once this node's ranks have ended, the others' usually follow at once.
EAGER_TICK_SECONDS = 0.05
EAGER_TICKS = 40


class DelegatingAgent(SimpleElasticAgent):  # type: ignore[misc]
    """torch forms the group, assigns ranks, and decides when to restart or regroup."""

    def __init__(self, join: messages.Join, venue: Venue, launcher: Link, inbox: Inbox) -> None:
        spec = WorkerSpec(
            role=join.role,
            local_world_size=join.ranks,
            rdzv_handler=venue.handler,
            entrypoint="cpulaunch",
            max_restarts=join.max_restarts,
            monitor_interval=MONITOR_INTERVAL,
            local_addr=venue.own_address,
        )
        super().__init__(spec)
        self._meeting, self._venue, self._launcher, self._inbox = join.meeting, venue, launcher, inbox
        self._static = join.meeting.backend == "static"
        self._rounds = 0
        self._ranks_running = False
        self._ranks_store: object = None
        self._eager_ticks = 0
        self._leaving = False
        self._own_failure: messages.RanksFailed | None = None
        self._report_at = 0.0
        self._ledger: Ledger
        self.failure: Failure | None = None

    def finish(self) -> None:
        """Ends this node's part. The store may be gone already, and then nobody needs it."""
        with contextlib.suppress(Exception):
            if self._venue.server:
                self._ledger.wait_until_all_left(self.failure.lost_nodes if self.failure else 0)
            elif not self._leaving:  # a node that was told to go leaves an elastic job open for the others
                self._venue.handler.shutdown()

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        node_rank, nodes = worker_group.group_rank, worker_group.group_world_size
        assert node_rank is not None and nodes is not None
        # The static handler hands out the same keys every round; the others start each round afresh.
        self._ledger = Ledger(worker_group.store, str(self._rounds if self._static else 0), node_rank, nodes)
        shares_store = self._static and self._rounds == 0
        port = self._open_ranks_store() if node_rank == 0 and not shares_store else self._meeting.port
        self._ledger.introduce(Member(self._meeting.name, self._venue.own_address, self._venue.store_address, port))
        master = self._ledger.members[0]
        as_given = self._static and not is_loopback(self._meeting.host)
        first = worker_group.workers[0]
        self._launcher.send(
            messages.StartRanks(
                master_addr=self._meeting.host if as_given else self._ledger.address_of(0) or master.name,
                master_port=master.ranks_port,
                world_size=first.world_size,
                first_rank=first.global_rank,
                node_rank=node_rank,
                nodes=nodes,
                restart_count=self._rounds,
                own_address=self._ledger.address_of(node_rank),
            )
        )
        self._rounds += 1
        self._ranks_running, self._own_failure, self.failure = True, None, None
        return {worker.local_rank: worker.global_rank for worker in worker_group.workers}

    def _open_ranks_store(self) -> int:
        """A store per round: in an old one, gloo would find the addresses of ranks that are dead."""
        self._ranks_store = store = open_server(0)
        return int(store.port)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._eager_ticks -= 1
        _, message = self._inbox.get(EAGER_TICK_SECONDS if self._eager_ticks > 0 else TICK_SECONDS)
        self._take(message)
        self._report_own_failure()
        self._ledger.beat()
        self._launcher.send(messages.Alive())
        silent = self._ledger.silent_neighbour(self._meeting.node_timeout)
        if silent is not None:
            name, seconds = self._ledger.members[silent].name, self._meeting.node_timeout
            self._report_lost(f"node {silent} ({name}) has not answered for {seconds:g} s: it is down or cut off")
        self.failure = self._ledger.first_failure()
        if self.failure:
            return self._failed(self.failure)
        if self._ledger.all_succeeded():
            self._ledger.leave()
            return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})
        return RunResult(WorkerState.HEALTHY)

    def _failed(self, failure: Failure) -> RunResult:
        if failure.final or self._leaving:
            self._remaining_restarts = 0
        if self._remaining_restarts:
            self._launcher.send(messages.Notice(f"{failure.text}; restarts left: {self._remaining_restarts}"))
        self._ledger.leave()
        return RunResult(WorkerState.FAILED)

    def _take(self, message: object) -> None:
        if isinstance(message, messages.NoMoreRestarts):
            self._leaving = True
        elif isinstance(message, messages.RanksFailed):
            self._own_failure = message
            self._report_at = time.monotonic() + (CAUSE_SECONDS if message.consequence else 0)
        elif isinstance(message, messages.RanksEnded):
            self._ranks_running, self._eager_ticks = False, EAGER_TICKS
            if message.status == 0:
                self._ledger.report_success()
        elif isinstance(message, messages.Closed):
            self._ranks_running, self._leaving = False, True
            self._report_lost(f"the launcher on {self._meeting.name} has died")

    def _report_own_failure(self) -> None:
        failed = self._own_failure
        if failed is None or time.monotonic() < self._report_at:
            return
        # Ranks also fail when another node stops its own to let a newcomer in. That costs no restart.
        if self._leaving or not self._venue.handler.num_nodes_waiting():
            self._own_failure = None
            final = failed.final or (self._static and self._leaving)
            self._ledger.report(Failure(failed.status, f"on {self._meeting.name}, {failed.summary}", final))

    def _report_lost(self, text: str) -> None:
        self._ledger.report(Failure(1, text, final=self._static, lost_nodes=1))

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self._launcher.send(messages.StopRanks())
        while self._ranks_running:
            _, message = self._inbox.get()
            self._ranks_running = not isinstance(message, (messages.RanksEnded, messages.Closed))
            self._leaving |= isinstance(message, messages.NoMoreRestarts)

    def _exit_barrier(self) -> None:
        """Success is already the ledger's word that all nodes are done, however far apart they finish."""

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """The launcher stops the ranks when it gets the verdict."""
