"""Finds the master for a rank that mpirun, srun or `flux run` started. They give ranks, but no address."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Iterable

from cpulaunch.cluster import network, shared_files
from cpulaunch.console import say
from cpulaunch.launch.job import Job
from cpulaunch.model import LOOPBACK, OuterRank
from cpulaunch.process.ports import Reservation, claim
from cpulaunch.schedulers.launchers import mpi_launchers
from cpulaunch.schedulers.registry import present

ADDRESS_SECONDS = 60.0
CALL_BACK_SECONDS = 30.0


def master_variables(job: Job, outer: OuterRank) -> dict[str, str]:
    """MASTER_ADDR, MASTER_PORT and gloo's interface. Flags come first, then the user's variables."""
    settings, known = job.settings, {**job.environ, **outer.env}
    address, port = known.get("MASTER_ADDR"), known.get("MASTER_PORT")
    one_node = outer.local_world_size == outer.world_size
    if outer.launcher != "torchrun":
        address = settings.master_addr or address
        port = str(settings.master_port or port)
        port_is_ours = not settings.master_port and "MASTER_PORT" in outer.env
        if address is None or (one_node and port_is_ours):
            address, port = _from_rank_zero(job, outer, address, port, port_is_ours)
        elif outer.launcher == "srun" and not one_node:
            address = _node_address(address, job)
    variables = {name: value for name, value in (("MASTER_ADDR", address), ("MASTER_PORT", port)) if value}
    own = LOOPBACK if one_node else settings.local_addr or _own_address(job, outer, address)
    return {**variables, **network.interface_variables(own, job.environ)}


def claim_master_port(job: Job, outer: OuterRank) -> None:
    """For as long as the rank runs. Each has a claim of its own, since srun lets the rest go on if one is refused."""
    settings = job.settings
    if settings.master_port and outer.launcher != "torchrun":
        master = settings.master_addr or {**job.environ, **outer.env}.get("MASTER_ADDR")
        lock = claim(settings.master_port, f"{outer.rank}@{master}" if outer.rank else "")
        os.set_inheritable(lock.detach(), True)


def _from_rank_zero(job: Job, outer: OuterRank, address: str | None, port: str, any_port: bool) -> tuple[str, str]:
    """Rank 0 leaves a file for each rank. Its reader removes it, so the next launch finds no stale one."""
    name = outer.env.get("TORCHELASTIC_RUN_ID") or f"{outer.launcher}-{outer.env.get('MASTER_PORT', port)}"
    with contextlib.suppress(OSError):
        folder = shared_files.folder(job.environ)
        if outer.rank == 0:
            address = address or _address_to_publish()
            shared_files.remove_stale(folder)
            offered = str(_hold_port(int(port))) if any_port else port
            for rank in range(1, outer.world_size):
                shared_files.write(os.path.join(folder, f"{name}.{rank}"), f"{address} {offered}")
            return address, offered
        path = os.path.join(folder, f"{name}.{outer.rank}")
        if os.access(folder, os.W_OK) and (
            text := shared_files.read(path, min(ADDRESS_SECONDS, job.settings.join_timeout))
        ):
            shared_files.remove(path)
            address, _, port = text.partition(" ")
    if address is None:
        # No error, since the script may not need a master at all.
        say("rank 0 could not pass on its address through a shared home folder; give --master-addr")
    return address or "", port


def _hold_port(preferred: int) -> int:
    """The socket stays open across the exec, so the port is this job's until torch listens on it."""
    reservation = Reservation(preferred, or_any=True)
    with contextlib.suppress(OSError):  # it is closed where it cannot be shared
        os.set_inheritable(reservation.socket.detach(), True)
    return reservation.port


def _address_to_publish() -> str:
    """The address that mpirun itself talks to the other nodes from; else the hostname's; else any."""
    own, launchers = network.outward_addresses(), mpi_launchers()
    # MPICH starts the ranks beside mpiexec before the other nodes have called it.
    beside_mpiexec = any(os.path.basename(words[0]).startswith("mpi") for words in launchers.values())
    deadline = time.monotonic() + (CALL_BACK_SECONDS if beside_mpiexec and len(own) > 1 else 0)
    while not (used := _addresses_in_use(launchers, own)) and time.monotonic() < deadline:
        time.sleep(shared_files.POLL_SECONDS)
    named = (address for _, address in network.resolve(socket.gethostname()) if address in own)
    return next(itertools.chain(used, named, own), LOOPBACK)


def _addresses_in_use(pids: Iterable[int], own: list[str]) -> list[str]:
    """Those of `own` from which these processes are connected to another machine."""
    import psutil

    used = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            connections = getattr(process, "net_connections", None) or process.connections  # renamed in 6.0
            for connection in connections("tcp"):
                ends = [end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr) if end]
                if len(ends) == 2 and ends[0] in own and ends[1] not in own:
                    used.append(ends[0])
    return used


def _node_address(node: str, job: Job) -> str:
    """A scheduler's name for a node need not resolve."""
    told = (scheduler.address_of(node, job.environ) for scheduler in present(job.environ))
    return node if network.resolve(node) else next(filter(None, told), node)


def _own_address(job: Job, outer: OuterRank, master: str | None) -> str | None:
    own = network.source_address(master) if master else None
    if own and not network.is_loopback(own):
        return own
    # The master's own name often resolves to loopback there, so look at the way to another node.
    for scheduler in present(job.environ):
        if (task := scheduler.task_rank(job.environ)) and task.hosts:
            return network.source_address(_node_address(task.hosts[1], job)) if task.hosts[1:] else None
    return None if outer.launcher == "torchrun" else _address_to_publish()
