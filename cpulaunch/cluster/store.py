"""The job's rendezvous store: reaching it, and what the nodes keep in it about each other.

Only the rendezvous process loads this, since it imports torch.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from cpulaunch.cluster.link import Clock
from cpulaunch.cluster.messages import Rendezvous
from cpulaunch.cluster.network import is_loopback, is_own_address
from cpulaunch.errors import UserError

POLL_SECONDS = 0.2
CONNECT_SECONDS = 5.0
LINGER_SECONDS = 5.0
LISTED_NODES = 10


@dataclass(frozen=True)
class StoreConnection:
    handler: RendezvousHandler
    server: TCPStore | None  # set on the node that hosts the store
    own_address: str | None  # the two ends of this node's connection to the store
    store_address: str | None


def connect(rendezvous: Rendezvous) -> StoreConnection:
    deadline = time.monotonic() + rendezvous.join_timeout
    options: dict[str, object] = {
        "timeout": int(rendezvous.join_timeout),
        "join_timeout": int(rendezvous.join_timeout),
    }
    server, own_address, store_address = None, None, None
    if rendezvous.options.get("store_type", "tcp") == "tcp":
        server = _serve(rendezvous)
        own_address, store_address = _wait_for_store(rendezvous, deadline)
        endpoint = (
            f"[{rendezvous.host}]:{rendezvous.port}"
            if ":" in rendezvous.host
            else f"{rendezvous.host}:{rendezvous.port}"
        )
    else:
        endpoint = rendezvous.host
    # The handler is a client even beside our server: before torch 2.4 a host would bind the port again.
    options.update(rendezvous.options, is_host=False)
    if rendezvous.backend == "static":
        _wait_for_nodes(rendezvous, server, deadline)
        options["rank"] = rendezvous.node_rank
    own_address = rendezvous.local_address or own_address
    parameters = RendezvousParameters(
        rendezvous.backend,
        endpoint,
        rendezvous.run_id,
        rendezvous.min_nodes,
        rendezvous.max_nodes,
        own_address,
        **options,
    )
    return StoreConnection(get_rendezvous_handler(parameters), server, own_address, store_address)


def open_server(port: int) -> TCPStore:
    """A store that listens on `port`, or on a free one for 0. torch's static handler shares it (multi_tenant)."""
    return TCPStore("localhost", port, is_master=True, wait_for_workers=False, multi_tenant=port != 0)


def _serve(rendezvous: Rendezvous) -> TCPStore | None:
    if rendezvous.backend == "static" and rendezvous.node_rank == 0:
        try:
            return open_server(rendezvous.port)
        except RuntimeError:
            raise UserError(
                f"cannot listen on port {rendezvous.port} of {rendezvous.name}: another job, or another "
                "node rank 0, may have it; choose another --master-port"
            ) from None
    wish = rendezvous.options.get("is_host")
    hosts = is_own_address(rendezvous.host) if wish is None else wish.lower() in ("1", "true", "t", "yes", "y")
    if rendezvous.backend == "c10d" and hosts:
        with contextlib.suppress(RuntimeError):  # another launcher on this machine was first
            return open_server(rendezvous.port)
    return None


def _wait_for_store(rendezvous: Rendezvous, deadline: float) -> tuple[str, str]:
    """torch's client would wait too, but for twice its timeout, and would not say which route it took."""
    while True:
        try:
            with socket.create_connection((rendezvous.host, rendezvous.port), CONNECT_SECONDS) as probe:
                if probe.getsockname() != probe.getpeername():  # TCP lets a socket connect to itself
                    return probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"the master at {rendezvous.host}:{rendezvous.port} did not answer within "
                    f"{rendezvous.join_timeout:g} s ({error.strerror or error}); check that it runs and "
                    "that the address is right, or raise --join-timeout"
                ) from None
        time.sleep(POLL_SECONDS)


def _wait_for_nodes(rendezvous: Rendezvous, server: TCPStore | None, deadline: float) -> None:
    """torch's static handler only counts. This names who is missing, doubled or misconfigured."""
    if server:
        server.set("cpulaunch/run-id", rendezvous.run_id)
        server.set("cpulaunch/nodes", str(rendezvous.max_nodes))
    store = server or TCPStore(rendezvous.host, rendezvous.port, timeout=timedelta(seconds=rendezvous.join_timeout))
    if (run_id := store.get("cpulaunch/run-id").decode()) != rendezvous.run_id:
        raise UserError(
            f"{rendezvous.host}:{rendezvous.port} is the master of another job, with --rdzv-id {run_id}; "
            "choose another --master-port, or give all nodes of a job the same id"
        )
    expected = int(store.get("cpulaunch/nodes"))
    if expected != rendezvous.max_nodes:
        raise UserError(
            f"--nnodes is {rendezvous.max_nodes} here and {expected} on the master; give all nodes the same"
        )
    if store.add(f"cpulaunch/arrived/{rendezvous.node_rank}", 1) > 1:
        raise UserError(f"another node has already joined with --node-rank {rendezvous.node_rank}; give each its own")
    store.add("cpulaunch/arrivals", 1)
    while store.add("cpulaunch/arrivals", 0) < expected:
        if time.monotonic() > deadline or store.add("cpulaunch/given-up", 0):
            raise _give_up(rendezvous, store, hosting=server is not None)
        time.sleep(POLL_SECONDS)


def _give_up(rendezvous: Rendezvous, store: TCPStore, *, hosting: bool) -> UserError:
    ranks = range(rendezvous.max_nodes)
    missing = [str(rank) for rank in ranks if not store.add(f"cpulaunch/arrived/{rank}", 0)]
    store.add("cpulaunch/given-up", 1)
    if hosting:
        _linger(store, "cpulaunch/given-up", rendezvous.max_nodes - len(missing))
    listed = ", ".join(missing[:LISTED_NODES]) + (", ..." if len(missing) > LISTED_NODES else "")
    return UserError(
        f"node rank {listed} of {rendezvous.max_nodes} nodes did not arrive within {rendezvous.join_timeout:g} s; "
        "start the same command there, or raise --join-timeout"
    )


def _linger(store: TCPStore, counter: str, expected: int) -> None:
    """Keeps the store up until the other nodes have read how the job ended."""
    deadline = time.monotonic() + LINGER_SECONDS
    while store.add(counter, 0) < expected and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 4)


@dataclass(frozen=True)
class Member:
    name: str
    address: str | None
    store_address: str | None
    ranks_port: int  # of the store that the ranks meet on; only node 0 has one


@dataclass(frozen=True)
class Failure:
    status: int
    text: str
    final: bool  # no restart can fix it
    lost_nodes: int = 0
    expected: bool = False  # the ranks were told to stop, so the job's end needs no explanation


class RoundState:
    """torch's agent notices only its own workers. With this it also learns of a failure elsewhere, or of a
    silent node, before a collective times out. Uses only set, get and add, which every backend's store has.
    """

    def __init__(self, store: Any, prefix: str, node_rank: int, nodes: int) -> None:
        self._store, self._prefix = store, f"cpulaunch/{prefix}/"
        self._node_rank, self._nodes = node_rank, nodes
        self._clock = Clock()
        self._neighbour_beats, self._neighbour_heard = 0, 0.0
        self.members: list[Member] = []

    def join(self, member: Member) -> None:
        """Waits for every node of the round, and learns who they are."""
        self._set(f"member/{self._node_rank}", asdict(member))
        if self._node_rank == 0:
            self._set("members", [self._get(f"member/{rank}") for rank in range(self._nodes)])
        self.members = [Member(**fields) for fields in self._get("members")]
        self._neighbour_heard = self._clock.now()

    def address_of(self, node_rank: int) -> str | None:
        """A node that reaches the store over loopback is known to the others by the store's address."""
        address = self.members[node_rank].address
        if address is None or not is_loopback(address):
            return address
        seen = (member.store_address for member in self.members)
        return next((other for other in seen if other and not is_loopback(other)), address)

    def send_heartbeat(self) -> None:
        self._add(f"beats/{self._node_rank}", 1)

    def silent_neighbour(self, timeout: float) -> int | None:
        """Each node watches the next in a ring, so the work per node does not grow with the job."""
        neighbour = (self._node_rank + 1) % self._nodes
        beats, now = self._add(f"beats/{neighbour}", 0), self._clock.now()
        if beats != self._neighbour_beats:
            self._neighbour_beats, self._neighbour_heard = beats, now
        return neighbour if now - self._neighbour_heard > timeout else None

    def report(self, failure: Failure) -> None:
        """Only the first failure counts: the later ones are its consequences."""
        if self._add("failures", 1) == 1:
            self._set("failure", asdict(failure))

    def first_failure(self) -> Failure | None:
        return Failure(**self._get("failure")) if self._add("failures", 0) else None

    def report_success(self) -> None:
        self._add("successes", 1)

    def all_succeeded(self) -> bool:
        return self._add("successes", 0) >= self._nodes

    def leave(self) -> None:
        self._add("left", 1)

    def wait_until_all_left(self, lost_nodes: int) -> None:
        _linger(self._store, self._prefix + "left", self._nodes - lost_nodes)

    def _set(self, key: str, value: object) -> None:
        self._store.set(self._prefix + key, json.dumps(value))

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(self._prefix + key))

    def _add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))
