"""Settings for a job on several nodes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cpulaunch.errors import shown
from cpulaunch.settings.option import choice, duration, number, option, switch, text

MAX_NODES = 100_000
SCHEDULERS = ("slurm", "torque", "openpbs", "lsf", "gridengine", "flux")


def node_range(value: str) -> tuple[int, int]:
    low, colon, high = value.partition(":")
    count = number(1, MAX_NODES)
    least, most = count(low), count(high if colon else low)
    if least > most:
        raise ValueError(f"{shown(value)} falls; write the smaller count first, like 2:4")
    return least, most


def _render_range(nodes: tuple[int, int]) -> str:
    return str(nodes[0]) if nodes[0] == nodes[1] else f"{nodes[0]}:{nodes[1]}"


def address(value: str) -> str:
    host = value.strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"\w[\w.-]{0,252}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[\w:.%]{0,60}", host, re.ASCII):
        raise ValueError(f"{shown(value)} is not a host; use a name or an IP address, without a port")
    return host


def split_endpoint(value: str) -> tuple[str, int | None]:
    """`host`, `host:port` or `[v6 address]:port`."""
    host, colon, port = value.strip().rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        return address(value), None
    return address(host), number(0, 65535)(port)


def _endpoint(value: str) -> str:
    if not value.startswith("/"):  # with store_type=file the endpoint is a path
        split_endpoint(value)
    return value.strip()


def rendezvous_options(value: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(key.strip() and content.strip() for key, _, content in pairs):
        raise ValueError(f"{shown(value)} is not a list of options; use key=value,key=value")
    return {key.strip(): content.strip() for key, _, content in pairs}


def _options(value: str) -> str:
    rendezvous_options(value)
    return value


def _patience(value: str) -> float:
    seconds = duration(value)
    if seconds < 2:
        raise ValueError(f"{shown(value)} is too short for nodes to answer; use 2s or more")
    return seconds


@dataclass(frozen=True)
class Nodes:
    nnodes: tuple[int, int] | None = option(
        None, node_range, "Number of nodes, or MIN:MAX for an elastic job.", "N", render=_render_range
    )
    node_rank: int | None = option(None, number(0, MAX_NODES), "This node's number, from 0.", "N")
    master_addr: str | None = option(None, address, "Address of the first node.", "HOST")
    master_port: int | None = option(None, number(0, 65535), "Port on the first node.", "PORT")
    rdzv_backend: str | None = option(None, text, "torch's rendezvous: static or c10d.", "NAME")
    rdzv_endpoint: str | None = option(None, _endpoint, "Where the nodes meet.", "HOST:PORT")
    rdzv_id: str | None = option(None, text, "A name that the nodes of one job share.", "ID")
    rdzv_conf: str | None = option(None, _options, "Options of the rendezvous backend.", "KEY=VALUE,...")
    local_addr: str | None = option(
        None, address, "This node's address. Default: the one that reaches the master.", "HOST"
    )
    hostfile: str | None = option(None, text, "Start the job on these hosts over ssh.", "FILE")
    ssh: str = option("ssh", text, "The ssh command for --hostfile, with its options.", "COMMAND")
    join_timeout: float = option(600.0, _patience, "Wait for all nodes this long. Default: 10m.", "TIME")
    node_timeout: float = option(60.0, _patience, "A node silent for this long is lost. Default: 60s.", "TIME")
    scheduler: str = option(
        "auto", choice("auto", "none", *SCHEDULERS), "Whose batch job this is, or none to ignore it.", "NAME"
    )
    whole_node: bool = option(False, switch, "Use every core of a node, past the scheduler's slot count.")

    @property
    def spans_nodes(self) -> bool:
        """Whether these settings ask for the cluster stage."""
        return bool(self.hostfile or self.node_rank or (self.nnodes and self.nnodes[1] > 1))
