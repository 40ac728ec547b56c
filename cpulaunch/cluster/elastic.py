"""torch's elastic agent, with its workers started and stopped by the launcher."""

from __future__ import annotations

import contextlib
import queue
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
from cpulaunch.cluster.link import TICK_SECONDS, Link
from cpulaunch.cluster.network import is_loopback
from cpulaunch.cluster.store import Failure, Member, RoundState, StoreConnection, open_server
from cpulaunch.model import RankGroup

# torch sleeps this long between polls of the workers; `_monitor_workers` does the real waiting.
MONITOR_INTERVAL = 0.001
# A rank that fails closes its connections first and exits last, so its peers can die before it does.
CAUSE_SECONDS = 5.0
# Once this node's ranks have ended, the others' usually follow at once.
EAGER_TICK_SECONDS = 0.05
EAGER_TICKS = 40


class DelegatingAgent(SimpleElasticAgent):  # type: ignore[misc]
    """torch forms the group, assigns ranks, and decides when to restart or regroup."""

    def __init__(
        self, join: messages.Join, connection: StoreConnection, launcher: Link, inbox: queue.SimpleQueue[object]
    ) -> None:
        spec = WorkerSpec(
            role=join.role,
            local_world_size=join.ranks,
            rdzv_handler=connection.handler,
            entrypoint="cpulaunch",
            max_restarts=join.max_restarts,
            monitor_interval=MONITOR_INTERVAL,
            local_addr=connection.own_address,
        )
        super().__init__(spec)
        self._config, self._connection, self._launcher, self._inbox = join.rendezvous, connection, launcher, inbox
        self._static = join.rendezvous.backend == "static"
        self._rounds = 0
        self._ranks_running = False
        self._ranks_store: object = None
        self._eager_ticks = 0
        self._leaving = False
        self._own_failure: messages.RanksFailed | None = None
        self._report_at = 0.0
        self._round: RoundState
        self.failure: Failure | None = None

    def finish(self) -> None:
        """Ends this node's part. The store may be gone already, and then nobody needs it."""
        with contextlib.suppress(Exception):
            if self._connection.server:
                self._round.wait_until_all_left(self.failure.lost_nodes if self.failure else 0)
            elif not self._leaving:  # a node that was told to go leaves an elastic job open for the others
                self._connection.handler.shutdown()

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        node_rank, nodes = worker_group.group_rank, worker_group.group_world_size
        assert node_rank is not None and nodes is not None
        # The static handler hands out the same keys every round; the others start each round afresh.
        self._round = RoundState(worker_group.store, str(self._rounds if self._static else 0), node_rank, nodes)
        shares_store = self._static and self._rounds == 0
        port = self._open_ranks_store() if node_rank == 0 and not shares_store else self._config.port
        self._round.join(Member(self._config.name, self._connection.own_address, self._connection.store_address, port))
        master = self._round.members[0]
        as_given = self._static and not is_loopback(self._config.host)
        first = worker_group.workers[0]
        group = RankGroup(
            master_addr=self._config.host if as_given else self._round.address_of(0) or master.name,
            master_port=master.ranks_port,
            size=first.world_size,
            first_rank=first.global_rank,
            node_rank=node_rank,
            nodes=nodes,
            restart_count=self._rounds,
            run_id=self._config.run_id,
        )
        self._launcher.send(messages.StartRanks(group, self._round.address_of(node_rank)))
        self._rounds += 1
        self._ranks_running, self._own_failure, self.failure = True, None, None
        return {worker.local_rank: worker.global_rank for worker in worker_group.workers}

    def _open_ranks_store(self) -> int:
        """A store per round: in an old one, gloo would find the addresses of ranks that are dead."""
        self._ranks_store = store = open_server(0)
        return int(store.port)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._eager_ticks -= 1
        with contextlib.suppress(queue.Empty):
            self._take(self._inbox.get(timeout=EAGER_TICK_SECONDS if self._eager_ticks > 0 else TICK_SECONDS))
        self._report_own_failure()
        self._round.send_heartbeat()
        self._launcher.send(messages.Heartbeat())
        silent = self._round.silent_neighbour(self._config.node_timeout)
        if silent is not None:
            name, seconds = self._round.members[silent].name, self._config.node_timeout
            self._report_lost(f"node {silent} ({name}) has not answered for {seconds:g} s: it is down or cut off")
        self.failure = self._round.first_failure()
        if self.failure:
            return self._failed(self.failure)
        if self._round.all_succeeded():
            self._round.leave()
            return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})
        return RunResult(WorkerState.HEALTHY)

    def _failed(self, failure: Failure) -> RunResult:
        if failure.final or self._leaving:
            self._remaining_restarts = 0
        if self._remaining_restarts:
            self._launcher.send(messages.Notice(f"{failure.text}; restarts left: {self._remaining_restarts}"))
        self._round.leave()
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
                self._round.report_success()
        elif isinstance(message, messages.Closed):
            self._ranks_running, self._leaving = False, True
            self._report_lost(f"the launcher on {self._config.name} has died")

    def _report_own_failure(self) -> None:
        failed = self._own_failure
        if failed is None or time.monotonic() < self._report_at:
            return
        # Ranks also fail when another node stops its own to let a newcomer in. That costs no restart.
        if self._leaving or not self._connection.handler.num_nodes_waiting():
            self._own_failure = None
            final = failed.final or (self._static and self._leaving)
            text = f"on {self._config.name}, {failed.summary}"
            self._round.report(Failure(failed.status, text, final, expected=failed.expected))

    def _report_lost(self, text: str) -> None:
        self._round.report(Failure(1, text, final=self._static, lost_nodes=1))

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self._launcher.send(messages.StopRanks())
        while self._ranks_running:
            message = self._inbox.get()
            self._ranks_running = not isinstance(message, (messages.RanksEnded, messages.Closed))
            self._leaving |= isinstance(message, messages.NoMoreRestarts)

    def _exit_barrier(self) -> None:
        """Success already means that all nodes are done, however far apart they finish."""

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """The launcher stops the ranks when it hears that the job has ended."""
