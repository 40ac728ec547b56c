"""Reads the rank that torchrun, mpirun, srun or `flux run` gave this process."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from dataclasses import replace

from cpulaunch.errors import UserError
from cpulaunch.model import LOOPBACK, OuterRank, RankGroup
from cpulaunch.schedulers.allocation import read_node_grant
from cpulaunch.schedulers.hosts import whole_number
from cpulaunch.schedulers.registry import present

# Below the kernel's ephemeral ports, and below torchrun's 29400 and 29500.
FIRST_PORT, PORT_COUNT = 10_007, 19_001

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_BINDING_PARAMETERS = ("binding_policy", "mapping_policy", "cpu_set", "cpu_list", "rankfile", "cpus_per_proc")
_BINDING_FLAGS = {"bind-to", "map-by", "cpu-set", "cpu-list", "rankfile"}
_MPI_PROGRAMS = ("mpirun", "mpiexec", "orterun", "orted", "prte", "hydra_")


def read_outer_rank(environ: Mapping[str, str]) -> OuterRank | None:
    """None too for the only task of a launcher, which stays a plain process."""
    outer = _innermost(environ)
    if outer is None or outer.world_size == 1:
        return None
    if not (outer.rank < outer.world_size and outer.local_rank < outer.local_world_size <= outer.world_size):
        raise UserError(
            f"the variables of {outer.launcher} disagree: rank {outer.rank} of {outer.world_size}, and "
            f"{outer.local_rank} of {outer.local_world_size} on this node; unset those left from another job"
        )
    return replace(outer, env={name: value for name, value in outer.env.items() if not environ.get(name)})


def _innermost(environ: Mapping[str, str]) -> OuterRank | None:
    """torchrun runs under mpirun, and mpirun starts its daemons with srun."""
    if _has(environ, _TORCHRUN):
        return _torchrun(environ)
    if read_node_grant(environ):
        return None  # whatever started this node's launcher, it was not starting ranks
    if _has(environ, _OPEN_MPI):
        return _open_mpi(environ)
    if _has(environ, _HYDRA):
        return _hydra(environ)
    return next(filter(None, (scheduler.task_rank(environ) for scheduler in present(environ))), None)


def _has(environ: Mapping[str, str], names: tuple[str, ...]) -> bool:
    return all(environ.get(name) for name in names)


def _read(launcher: str, environ: Mapping[str, str], names: tuple[str, ...]) -> OuterRank:
    rank, size, local_rank, local_size = (
        whole_number(environ[name], name, least) for name, least in zip(names, (0, 1, 0, 1))
    )
    return OuterRank(launcher, rank, size, local_rank, local_size)


def _torchrun(environ: Mapping[str, str]) -> OuterRank:
    outer = _read("torchrun", environ, _TORCHRUN)
    sets_threads = outer.local_world_size > 1 and environ.get("OMP_NUM_THREADS") == "1"
    return replace(outer, own_variables=frozenset({"OMP_NUM_THREADS"} if sets_threads else ()))


def _open_mpi(environ: Mapping[str, str]) -> OuterRank:
    outer = _read("openmpi", environ, _OPEN_MPI)
    # Version 4 exports its binding options; version 5 keeps them on its command line.
    parameters = [name for name in environ if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    flags = {word.lstrip("-") for words in mpi_launchers().values() for word in words if word.startswith("-")}
    chosen = flags & _BINDING_FLAGS or any(name.endswith(_BINDING_PARAMETERS) for name in parameters)
    names = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    return with_variables(replace(outer, default_binding=not chosen), " ".join(environ.get(name, "") for name in names))


def _hydra(environ: Mapping[str, str]) -> OuterRank:
    """MPICH exports no job id, but all of a job's proxies report to one port of mpiexec."""
    outer = _read("mpich", environ, _HYDRA)
    words = next(iter(mpi_launchers().values()), [])
    control = words[words.index("--control-port") + 1] if "--control-port" in words[:-1] else ""
    return with_variables(outer, environ.get("I_MPI_HYDRA_UUID", control))


def with_variables(
    outer: OuterRank,
    identity: str,
    node: int | None = None,
    nodes: int | None = None,
    port: int | None = None,
    master: str | None = None,
) -> OuterRank:
    """Adds torchrun's environment. MASTER_ADDR is left out where only rank 0 can know it."""
    digest = zlib.crc32(identity.encode(errors="replace"))
    group = RankGroup(
        master or (LOOPBACK if outer.local_world_size == outer.world_size else ""),
        port or FIRST_PORT + digest % PORT_COUNT,
        outer.world_size,
        first_rank=outer.rank - outer.local_rank,
        node_rank=outer.rank // outer.local_world_size if node is None else node,
        nodes=nodes or -(-outer.world_size // outer.local_world_size),
        run_id=f"{outer.launcher}-{digest:08x}",
    )
    variables = group.variables(outer.local_rank, outer.local_world_size)
    del variables["TORCHELASTIC_SIGNALS_TO_HANDLE"]  # that launcher decides which signals arrive
    return replace(outer, env={name: value for name, value in variables.items() if value})


def mpi_launchers() -> dict[int, list[str]]:
    """The command lines of the MPI programs above this process, by pid, nearest first."""
    from cpulaunch.process import tree

    commands = {pid: tree.command(pid) for pid in tree.ancestors(os.getpid())}
    return {pid: words for pid, words in commands.items() if os.path.basename(words[0]).startswith(_MPI_PROGRAMS)}
