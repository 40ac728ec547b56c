"""The launcher that the user started, in a fan-out: it hands out the job, passes on signals, and reports."""

from __future__ import annotations

import os
import secrets
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cpulaunch.cluster import messages, network
from cpulaunch.cluster.assignment import Assignment
from cpulaunch.cluster.fleet import Fleet
from cpulaunch.cluster.layout import Site, common_meeting
from cpulaunch.cluster.link import STOP_SIGNALS, TICK_SECONDS, Clock, Inbox, Link
from cpulaunch.cluster.messages import Verdict
from cpulaunch.console import say
from cpulaunch.launch.job import Job
from cpulaunch.schedulers.allocation import node_grant

# A scheduler signals the head and every agent. What arrives from different senders this close is one signal.
SAME_SIGNAL_SECONDS = 3.0
LISTED_HOSTS = 5


@dataclass
class _Agent:
    rank: int
    port: int
    heard: float
    own_address: str  # of the head, as this agent reached it
    address: str
    ended: bool = False


class Head:
    def __init__(self, job: Job, sites: Sequence[Site]) -> None:
        self._job, self._sites = job, sites
        self._meeting = common_meeting(job.settings, "", len(sites))
        self._inbox, self._clock = Inbox(), Clock()
        self._fleet = Fleet(job, sites, self._inbox)
        self._agents: dict[Link, _Agent] = {}
        self._finished: set[int] = set()
        self._assigned = False
        self._held_signals: list[int] = []
        self._recent_signals: dict[int, tuple[float, set[object]]] = {}
        self._said = {note.text for note in job.plan.notes}
        self._last_check = 0.0
        self._unexplained: set[int] = set()
        self._failure: Verdict | None = None

    def run(self) -> Verdict:
        self._inbox.catch_signals()
        try:
            self._fleet.start()
            while not self._is_over():
                self._take(*self._inbox.get())
                if self._clock.now() - self._last_check >= TICK_SECONDS:
                    self._check()
        finally:
            for link in self._agents:
                link.hang_up()
            self._fleet.close(self._finished)
        return self._failure or Verdict(0)

    def _is_over(self) -> bool:
        return bool(self._assigned or self._failure) and all(agent.ended for agent in self._agents.values())

    def _take(self, sender: object, message: object) -> None:
        if isinstance(sender, Link) and sender in self._agents:
            self._take_from_agent(sender, message)
        elif isinstance(sender, Link) and isinstance(message, messages.Hello):
            self._welcome(sender, message)
        if isinstance(message, messages.Signal):
            self._signal(message.number, sender)

    def _take_from_agent(self, link: Link, message: object) -> None:
        agent = self._agents[link]
        agent.heard = self._clock.now()
        if isinstance(message, messages.Notice) and message.text not in self._said:
            self._said.add(message.text)
            say(message.text)
        elif isinstance(message, Verdict):
            agent.ended = True
            self._finished.add(agent.rank)
            link.hang_up()
            if message.status:
                self._fail(message)
        elif isinstance(message, messages.Closed) and not agent.ended:
            self._lose(agent, "its launcher has died, or the connection broke")

    def _welcome(self, link: Link, hello: messages.Hello) -> None:
        rank = self._fleet.ranks.pop(hello.identity, None)
        if rank is None or self._failure:
            link.send(Verdict(0))
            return
        self._agents[link] = _Agent(rank, hello.port, self._clock.now(), link.own_address, link.peer_address)
        if len(self._agents) == len(self._sites):
            self._assign()

    def _assign(self) -> None:
        job, master = self._job, next(agent for agent in self._agents.values() if agent.rank == 0)
        batch = job.situation.batch
        run_id = job.settings.rdzv_id or (batch and batch.job_id) or secrets.token_hex(8)
        umask = os.umask(0o077)
        os.umask(umask)
        for link, agent in self._agents.items():
            site = self._sites[agent.rank]
            # Where the master shares the head's machine, each node reaches it as it reached the head.
            beside_head = self._fleet.own_rank == 0 or network.is_loopback(master.address)
            meeting = replace(
                self._meeting,
                host=job.settings.master_addr or (agent.own_address if beside_head else master.address),
                port=job.settings.master_port or master.port,
                run_id=run_id,
                node_rank=agent.rank,
                name=site.host.name,
            )
            settings = replace(job.settings, ddp=site.ddp, python=job.python)
            environ = {**job.environ, **node_grant(batch, site.host, job.environ)}
            link.send(Assignment(settings, job.target, environ, job.extra_env, os.getcwd(), umask, meeting))
        self._assigned = True
        self._fleet.forget_secret()
        for number in self._held_signals:
            self._broadcast(messages.Signal(number))

    def _signal(self, number: int, sender: object) -> None:
        now = self._clock.now()
        since, senders = self._recent_signals.get(number, (0.0, set()))
        if senders and sender not in senders and now - since < SAME_SIGNAL_SECONDS:
            senders.add(sender)
            return
        self._recent_signals[number] = (now, {sender})
        if signal.getsignal(number) is signal.SIG_IGN:  # nohup
            return
        if self._assigned:
            self._broadcast(messages.Signal(number))
        elif number in STOP_SIGNALS:
            self._fail(Verdict(128 + number))
        else:
            self._held_signals.append(number)

    def _check(self) -> None:
        self._last_check = now = self._clock.now()
        self._broadcast(messages.Alive())
        for agent in self._agents.values():
            if not agent.ended and now - agent.heard > self._meeting.node_timeout:
                self._lose(agent, f"it has not answered for {self._meeting.node_timeout:g} s")
        if not self._assigned:
            self._check_arrivals(now)

    def _check_arrivals(self, now: float) -> None:
        missing = set(self._fleet.ranks.values())
        ended = {rank: cause for rank, cause in self._fleet.ended() if rank in missing}
        # Only on the second look, by when the command's last words have been read.
        for rank in sorted(self._unexplained & ended.keys()):
            self._fail(Verdict(1, f"could not start on {self._sites[rank].host.name}: {ended[rank]}"))
        self._unexplained = set(ended)
        if now > self._meeting.join_timeout:
            names = [self._sites[rank].host.name for rank in sorted(missing)]
            listed = ", ".join(names[:LISTED_HOSTS]) + (", ..." if len(names) > LISTED_HOSTS else "")
            text = f"{listed} did not arrive within {self._meeting.join_timeout:g} s"
            self._fail(Verdict(1, f"{text}; check the way there and back, or raise --join-timeout"))

    def _lose(self, agent: _Agent, cause: str) -> None:
        agent.ended = True
        self._fail(Verdict(1, f"lost node {agent.rank} ({self._sites[agent.rank].host.name}): {cause}"))

    def _fail(self, verdict: Verdict) -> None:
        if self._failure is None:
            self._failure = verdict
            self._broadcast(verdict)

    def _broadcast(self, message: object) -> None:
        for link, agent in self._agents.items():
            if not agent.ended:
                link.send(message)
