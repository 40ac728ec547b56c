"""The launcher that the user started, in a fan-out: it hands out the job, passes on signals, and reports."""

from __future__ import annotations

import os
import secrets
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from cpulaunch.cluster import messages, network
from cpulaunch.cluster.agent import Agent, Assignment, NodeFactory
from cpulaunch.cluster.layout import NodeSpec, static_rendezvous
from cpulaunch.cluster.link import TICK_SECONDS, Clock, Link, send_heartbeats
from cpulaunch.cluster.messages import JobEnded
from cpulaunch.cluster.node import Node
from cpulaunch.cluster.remote import RemoteAgents
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import Supervisor
from cpulaunch.process import signals
from cpulaunch.schedulers.allocation import node_grant
from cpulaunch.schedulers.hosts import own_name, own_position, same_host
from cpulaunch.schedulers.registry import named

_LISTED_HOSTS = 5
_OWN_IDENTITY = "head"


@dataclass
class _Peer:
    """An agent, as the head knows it."""

    rank: int
    port: int
    heard: float
    own_address: str  # of the head, as this agent reached it
    address: str
    ended: bool = False


def _own_rank(job: Job, nodes: Sequence[NodeSpec]) -> int | None:
    """The node rank of this machine, if it is among the nodes."""
    batch = job.situation.batch
    if batch and not job.settings.hostfile and named(batch.scheduler).shell_is_on_a_node:
        return 0
    position = own_position([node.host for node in nodes], job.environ)
    if position is None and job.settings.hostfile:
        names = (node.host.name.rpartition("@")[2] for node in nodes)
        position = next((rank for rank, name in enumerate(names) if network.is_own_address(name)), None)
    return position


class Head:
    def __init__(self, supervisor: Supervisor, job: Job, nodes: Sequence[NodeSpec], work: NodeFactory = Node) -> None:
        self._supervisor, self._job, self._nodes, self._work = supervisor, job, nodes, work
        self._rendezvous = static_rendezvous(job.settings, "", len(nodes))
        self._own_rank = _own_rank(job, nodes)
        names = [
            node.host.name.rpartition("@")[2] for node in nodes if same_host(node.host.name, own_name(job.environ))
        ]
        self._remote = RemoteAgents(supervisor, job, names)
        self._clock = Clock()
        self._awaited: dict[str, int] = {}  # node ranks, by the identity that an agent will give
        self._peers: dict[Link, _Peer] = {}
        self._finished: set[int] = set()
        self._assigned = False
        self._held_signals: list[int] = []
        self._deduplicator = signals.Deduplicator()
        self._said = {note.text for note in job.plan.notes}
        self._failure: JobEnded | None = None

    def run(self) -> JobEnded:
        supervisor = self._supervisor
        supervisor.signal_job = partial(self._signal, None)
        try:
            hosts = {rank: node.host for rank, node in enumerate(self._nodes) if rank != self._own_rank}
            self._awaited = self._remote.start(hosts, self._listen)
            if self._own_rank is not None:
                self._awaited[_OWN_IDENTITY] = self._own_rank
                ours, theirs = map(Link, socket.socketpair())
                self._listen(ours)
                Agent(supervisor, theirs, _OWN_IDENTITY, self._rendezvous.node_timeout, self._own_job, theirs.send)
            send_heartbeats(self._peers)
            supervisor.call_every(TICK_SECONDS, self._check)
            supervisor.run_until(self._is_over)
        finally:
            for link in self._peers:
                link.hang_up()
            self._remote.close(self._finished)
        return self._failure or JobEnded(0)

    def _own_job(self, assignment: Assignment) -> Job:
        return self._job.replanned(
            self._job.situation._replace(environ=assignment.environ), ddp=assignment.settings.ddp
        )

    def _is_over(self) -> bool:
        return bool(self._assigned or self._failure) and all(peer.ended for peer in self._peers.values())

    def _listen(self, link: Link) -> None:
        link.listen(partial(self._supervisor.post, self._take, link))

    def _take(self, link: Link, message: object) -> None:
        if isinstance(message, messages.Hello):
            self._welcome(link, message)
        if (peer := self._peers.get(link)) is None:
            return
        peer.heard = self._clock.now()
        if isinstance(message, messages.Signal):
            self._signal(link, message.number)
        elif isinstance(message, messages.Notice):
            self._say_once(message.text)
        elif isinstance(message, JobEnded):
            peer.ended = True
            self._finished.add(peer.rank)
            link.hang_up()
            if message.status:
                self._fail(message)
        elif isinstance(message, messages.Closed) and not peer.ended:
            self._lose(peer, "its launcher has died, or the connection broke")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._supervisor.say(text)

    def _welcome(self, link: Link, hello: messages.Hello) -> None:
        rank = self._awaited.pop(hello.identity, None)
        if rank is None or self._failure:
            link.send(JobEnded(0))
            return
        self._peers[link] = _Peer(rank, hello.port, self._clock.now(), *link.addresses())
        if len(self._peers) == len(self._nodes):
            self._assign()

    def _assign(self) -> None:
        job, master = self._job, next(peer for peer in self._peers.values() if peer.rank == 0)
        batch = job.situation.batch
        run_id = job.settings.rdzv_id or (batch and batch.job_id) or secrets.token_hex(8)
        umask = os.umask(0o077)
        os.umask(umask)
        # Where the master shares the head's machine, each node reaches it as it reached the head.
        beside_head = self._own_rank == 0 or network.is_loopback(master.address)
        for link, peer in self._peers.items():
            node = self._nodes[peer.rank]
            rendezvous = replace(
                self._rendezvous,
                host=job.settings.master_addr or (peer.own_address if beside_head else master.address),
                port=job.settings.master_port or master.port,
                run_id=run_id,
                node_rank=peer.rank,
                name=node.host.name,
            )
            settings = replace(job.settings, ddp=node.ddp, python=job.python)
            environ = {**job.environ, **node_grant(batch, node.host, job.environ)}
            link.send(
                Assignment(settings, job.target, environ, job.extra_env, os.getcwd(), umask, rendezvous, self._work)
            )
        self._assigned = True
        self._remote.forget_secret()
        for number in self._held_signals:
            self._broadcast(messages.Signal(number))

    def _signal(self, sender: Link | None, number: int) -> None:
        if signal.getsignal(number) is signal.SIG_IGN:  # nohup
            return
        if number in signals.STOP_OR_WARNING and not self._deduplicator.is_new(number, sender):
            return
        if self._assigned:
            self._broadcast(messages.Signal(number))
        elif number in signals.STOP or number == signal.SIGKILL:
            self._fail(JobEnded(128 + number))
        else:
            self._held_signals.append(number)

    def _check(self) -> None:
        now, timeout = self._clock.now(), self._rendezvous.node_timeout
        for peer in self._peers.values():
            if not peer.ended and now - peer.heard > timeout:
                self._lose(peer, f"it has not answered for {timeout:g} s")
        if self._assigned:
            running = {peer.rank for peer in self._peers.values() if not peer.ended}
            for rank, cause in self._remote.ended():
                if rank in running and not self._failure:
                    self._say_once(f"the output of {self._nodes[rank].host.name} is lost from here on: {cause}")
            return
        missing = set(self._awaited.values())
        for rank, cause in self._remote.ended():
            if rank in missing:
                self._fail(JobEnded(1, f"could not start on {self._nodes[rank].host.name}: {cause}"))
        if now > self._rendezvous.join_timeout:
            names = [self._nodes[rank].host.name for rank in sorted(missing)]
            listed = ", ".join(names[:_LISTED_HOSTS]) + (", ..." if len(names) > _LISTED_HOSTS else "")
            text = f"{listed} did not arrive within {self._rendezvous.join_timeout:g} s"
            self._fail(JobEnded(1, f"{text}; check the way there and back, or raise --join-timeout"))

    def _lose(self, peer: _Peer, cause: str) -> None:
        peer.ended = True
        self._fail(JobEnded(1, f"lost node {peer.rank} ({self._nodes[peer.rank].host.name}): {cause}"))

    def _fail(self, result: JobEnded) -> None:
        if self._failure is None:
            self._failure = result
            self._broadcast(result)

    def _broadcast(self, message: object) -> None:
        for link, peer in self._peers.items():
            if not peer.ended:
                link.send(message)
