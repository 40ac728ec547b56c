"""Which nodes a job runs on, and where they rendezvous. Decides; starts nothing."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace

from cpulaunch.cluster.messages import Rendezvous
from cpulaunch.errors import UserError, shown
from cpulaunch.formatting import counted
from cpulaunch.launch.job import Job
from cpulaunch.model import Host, Note
from cpulaunch.schedulers.hosts import MAX_HOSTS, expand, read_node_file, same_host, too_many_hosts, whole_number
from cpulaunch.settings import MAX_RANKS, Settings
from cpulaunch.settings.option import rendezvous_options, split_endpoint

# torchrun's defaults
STATIC_PORT = 29500
C10D_PORT = 29400


@dataclass(frozen=True)
class NodeSpec:
    """A node that the head starts."""

    host: Host
    ddp: str | int | None


def nodes_of(job: Job) -> list[NodeSpec]:
    """The nodes to fan out to; none where this launcher runs one node only."""
    settings, batch = job.settings, job.situation.batch
    if settings.spans_nodes and job.plan.mode == "instances":
        raise UserError("--instances runs on one node; use --ddp for several, or start it on each")
    if job.situation.outer:
        return []
    if settings.hostfile:
        return _first(_hostfile_nodes(job, settings.hostfile), settings, f"the host file {settings.hostfile!r}")
    started_on_each_node = settings.node_rank is not None or settings.rdzv_endpoint
    if not batch or started_on_each_node or not (settings.ddp or settings.spans_nodes):
        return []
    nodes = _first([NodeSpec(host, settings.ddp or 1) for host in batch.hosts], settings, f"job {batch.job_id}")
    return nodes if len(nodes) > 1 else []


def _hostfile_nodes(job: Job, path: str) -> list[NodeSpec]:
    if job.settings.node_rank is not None or job.settings.rdzv_endpoint:
        raise UserError("--hostfile starts every node itself; drop --node-rank and --rdzv-endpoint, or drop it")
    granted = job.situation.batch.hosts if job.situation.batch else ()
    by_short_name = {host.name.partition(".")[0].lower(): host for host in granted}
    nodes = []
    for name, slots in read_hostfile(path).items():
        grant = by_short_name.get(name.rpartition("@")[2].partition(".")[0].lower())
        cpus = grant.cpus if grant and same_host(grant.name, name) else None
        nodes.append(NodeSpec(Host(name, cpus), job.settings.ddp or slots or 1))
    return nodes


def _first(nodes: list[NodeSpec], settings: Settings, source: str) -> list[NodeSpec]:
    least, most = settings.nnodes or (1, len(nodes))
    if least > len(nodes):
        raise UserError(f"--nnodes asks for {least} nodes, and {source} has {len(nodes)}; lower it or leave it out")
    return nodes[:most]


def is_one_node_batch_job(job: Job) -> bool:
    """`--nnodes 1:4` in a one-node batch job, with nothing to tell other nodes where to join."""
    settings = job.settings
    return bool(job.situation.batch) and settings.node_rank is None and not settings.rdzv_endpoint


def idle_notes(job: Job, nodes: list[NodeSpec]) -> list[Note]:
    batch, settings = job.situation.batch, job.settings
    if not batch or job.situation.outer or (settings.spans_nodes and not nodes):
        return []
    idle = len(batch.hosts) - max(len(nodes), 1)
    if idle <= 0:
        return []
    fix = "--ddp uses them all" if not (settings.ddp or nodes) else "leave out --nnodes and --hostfile to use them all"
    text = f"{idle} of the {counted(len(batch.hosts), 'node')} of job {batch.job_id} will sit idle; {fix}"
    return [Note("idle-nodes", text, warning=True)]


def rendezvous_from(settings: Settings, name: str) -> Rendezvous:
    """From torchrun's flags, for a launcher that was started on each node."""
    least, most = settings.nnodes or (1, 1)
    rank = settings.node_rank
    dynamic = least < most or (settings.rdzv_endpoint and rank is None)
    backend = (settings.rdzv_backend or ("c10d" if dynamic else "static")).lower()
    if backend == "static":
        if least < most:
            raise UserError("a range of --nnodes needs an elastic rendezvous; use --rdzv-backend c10d")
        if (rank or 0) >= most:
            raise UserError(f"--node-rank {rank} needs --nnodes above {rank}; nodes count from 0")
    options = rendezvous_options(settings.rdzv_conf or "")
    host, port = _endpoint(settings, options, STATIC_PORT if backend == "static" else C10D_PORT)
    return replace(
        static_rendezvous(settings, name, most),
        backend=backend,
        host=host,
        port=port,
        min_nodes=least,
        node_rank=(rank or 0) if backend == "static" else None,
        local_address=settings.local_addr,
    )


def static_rendezvous(settings: Settings, name: str, nodes: int) -> Rendezvous:
    """A static rendezvous that still lacks its place."""
    options = rendezvous_options(settings.rdzv_conf or "")
    timeout = options.get("join_timeout") or options.get("timeout")
    if timeout and not timeout.isdecimal():
        raise UserError(f"--rdzv-conf: the timeout {timeout!r} is not a number; give whole seconds")
    return Rendezvous(
        backend="static",
        host="",
        port=0,
        run_id=settings.rdzv_id or "none",
        min_nodes=nodes,
        max_nodes=nodes,
        node_rank=None,
        name=name,
        join_timeout=float(timeout or settings.join_timeout),
        node_timeout=settings.node_timeout,
        options=options,
    )


def _endpoint(settings: Settings, options: dict[str, str], default_port: int) -> tuple[str, int]:
    host, port = settings.master_addr, settings.master_port
    if options.get("store_type") == "file" and settings.rdzv_endpoint:
        return settings.rdzv_endpoint, 0
    if settings.rdzv_endpoint:
        try:
            host, port = split_endpoint(settings.rdzv_endpoint)
        except ValueError as error:
            raise UserError(f"--rdzv-endpoint: {error}") from None
    if port == 0:
        raise UserError("the other nodes cannot know a port of 0; choose one, like 29500")
    return host or "127.0.0.1", port or default_port


def read_hostfile(path: str) -> dict[str, int | None]:
    """Each host once, in order, with its slots. Takes the spellings of Open MPI, MPICH, DeepSpeed and PBS."""
    spellings: dict[str, str] = {}
    hosts: dict[str, int | None] = {}
    mentions = 0  # by bracket lists, which a short file could repeat without end
    for (names, slots, where), count in Counter(read_node_file(path, "host file", _read_line)).items():
        expanded = expand(names, where) if names not in hosts else [names]
        mentions += (len(expanded) - 1) * count
        for name in expanded:
            host = spellings.setdefault(name.lower(), name)
            hosts[host] = ((hosts.get(host) or 0) + (slots or 0) * count) or None
            if (hosts[host] or 0) > MAX_RANKS:
                raise UserError(f"{where}: {host} has more than {MAX_RANKS} slots, which is the limit")
        if max(len(hosts), mentions) > MAX_HOSTS:
            raise too_many_hosts(path)
    return hosts


def _read_line(line: str, where: str) -> tuple[str, int | None, str]:
    names, *attributes = "=".join(part.strip() for part in line.split("=")).split()
    slots = None
    if names.count(":") == 1:  # more than one is an IPv6 address
        names, _, count = names.partition(":")
        slots = whole_number(count, f"{where}, slots")
    for attribute in attributes:
        key, _, value = attribute.lower().partition("=")
        if key == "slots":
            slots = whole_number(value, f"{where}, slots")
        elif not re.fullmatch("max[-_]slots", key):
            raise UserError(f"{where}: {shown(attribute)} is not understood; write one HOST or HOST slots=N a line")
    return names, slots, where
