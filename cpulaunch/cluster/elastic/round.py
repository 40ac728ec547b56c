"""What the nodes of one round know of each other, kept in the rendezvous store.

torch's agent notices only its own workers. With this it also learns of a failure elsewhere, or of a node
that has gone silent, without waiting half an hour for a collective to time out.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from cpulaunch.cluster.elastic.store import linger
from cpulaunch.cluster.link import Clock
from cpulaunch.cluster.network import is_loopback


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
    final: bool  # no restart can mend it
    lost_nodes: int = 0


class RoundState:
    """Uses only set, get and add, which every backend's store has."""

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
        linger(self._store, self._prefix + "left", self._nodes - lost_nodes)

    def _set(self, key: str, value: object) -> None:
        self._store.set(self._prefix + key, json.dumps(value))

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(self._prefix + key))

    def _add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))
