"""What a job's processes tell each other. The user's Python loads this too, and may have none of our dependencies.

head ── agent on each node ── rendezvous process (torch's elastic agent)
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cpulaunch.model import RankGroup


@dataclass(frozen=True)
class Rendezvous:
    """Where and how one node meets the others."""

    backend: str
    host: str
    port: int
    run_id: str
    min_nodes: int
    max_nodes: int
    node_rank: int | None
    name: str
    join_timeout: float
    node_timeout: float
    local_address: str | None = None
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Join:
    rendezvous: Rendezvous
    ranks: int
    role: str
    max_restarts: int


@dataclass(frozen=True)
class StartRanks:
    group: RankGroup
    own_address: str | None


@dataclass(frozen=True)
class StopRanks:
    pass


@dataclass(frozen=True)
class RanksFailed:
    """Sent at the first failure, while the node's other ranks may still be stopping."""

    status: int
    summary: str
    consequence: bool = False  # the rank only lost a peer, whose own failure may be on its way
    final: bool = False  # a restart would fail in the same way
    expected: bool = False  # it died of a signal that we passed on


@dataclass(frozen=True)
class RanksEnded:
    status: int


@dataclass(frozen=True)
class NoMoreRestarts:
    pass


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class JobEnded:
    """How the whole job ended. From the head, an order to end it so."""

    status: int
    text: str = ""


@dataclass(frozen=True)
class Hello:
    """An agent's first message: which node it is, and a port that it keeps free in case it is the master."""

    identity: str
    port: int


@dataclass(frozen=True)
class Closed:
    """Made by the receiver when a link ends."""
