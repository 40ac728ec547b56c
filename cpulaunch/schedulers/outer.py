"""Reads the rank that torchrun, mpirun, srun or `flux run` gave this process."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace

from cpulaunch.errors import UserError
from cpulaunch.model import OuterRank
from cpulaunch.schedulers import slurm
from cpulaunch.schedulers.ancestors import mpi_launchers
from cpulaunch.schedulers.grant import has_node_grant
from cpulaunch.schedulers.reading import count_in, whole_number

# Below the kernel's ephemeral ports, and below torchrun's 29400 and 29500.
FIRST_PORT, PORT_COUNT = 10_007, 19_001
_PORTS_BETWEEN_STEPS = 7_919

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_BINDING_PARAMETERS = ("binding_policy", "mapping_policy", "cpu_set", "cpu_list", "rankfile", "cpus_per_proc")
_BINDING_FLAGS = {"bind-to", "map-by", "cpu-set", "cpu-list", "rankfile"}


def find_rank(environ: Mapping[str, str]) -> OuterRank | None:
    """The innermost launcher wins: torchrun runs under mpirun, and mpirun starts its daemons with srun."""
    if _has(environ, _TORCHRUN):
        outer = _torchrun(environ)
    elif has_node_grant(environ):
        return None  # whatever started this node's launcher, it was not starting ranks
    elif _has(environ, _OPEN_MPI):
        outer = _open_mpi(environ)
    elif _has(environ, _HYDRA):
        outer = _hydra(environ)
    elif _has(environ, ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")):
        outer = _flux(environ)
    elif slurm.in_task(environ) and _has(environ, ("SLURM_PROCID", "SLURM_LOCALID")):
        outer = _srun(environ)
    else:
        return None
    if outer.world_size == 1:
        return None
    if not (outer.rank < outer.world_size and outer.local_rank < outer.local_world_size <= outer.world_size):
        raise UserError(
            f"the variables of {outer.launcher} disagree: rank {outer.rank} of {outer.world_size}, and "
            f"{outer.local_rank} of {outer.local_world_size} on this node; unset those left from another job"
        )
    return replace(outer, env={name: value for name, value in outer.env.items() if not environ.get(name)})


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
    env = _variables(outer, " ".join(environ.get(name, "") for name in names))
    return replace(outer, default_binding=not chosen, env=env)


def _hydra(environ: Mapping[str, str]) -> OuterRank:
    """MPICH exports no job id, but all of a job's proxies report to one port of mpiexec."""
    outer = _read("mpich", environ, _HYDRA)
    words = next(iter(mpi_launchers().values()), [])
    control = words[words.index("--control-port") + 1] if "--control-port" in words[:-1] else ""
    return replace(outer, env=_variables(outer, environ.get("I_MPI_HYDRA_UUID", control)))


def _flux(environ: Mapping[str, str]) -> OuterRank:
    """Flux does not tell a node's task count. By default it deals tasks evenly, first nodes first."""
    rank = whole_number(environ["FLUX_TASK_RANK"], "FLUX_TASK_RANK", 0)
    local_rank = whole_number(environ["FLUX_TASK_LOCAL_ID"], "FLUX_TASK_LOCAL_ID", 0)
    size = whole_number(environ["FLUX_JOB_SIZE"], "FLUX_JOB_SIZE")
    nodes = count_in(environ, "FLUX_JOB_NNODES") or 1
    each, fuller_nodes = divmod(size, nodes)
    on_fuller_node = rank < fuller_nodes * (each + 1)
    node = rank // (each + 1) if on_fuller_node else (rank - fuller_nodes) // max(each, 1)
    outer = OuterRank("flux", rank, size, local_rank, max(each + on_fuller_node, local_rank + 1))
    return replace(outer, env=_variables(outer, environ.get("FLUX_JOB_ID", ""), node, nodes))


def _srun(environ: Mapping[str, str]) -> OuterRank:
    size = count_in(environ, "SLURM_STEP_NUM_TASKS") or count_in(environ, "SLURM_NTASKS") or 1
    hosts = slurm.step_hosts(environ)
    nodes = len(hosts) or 1
    local_size = slurm.tasks_here(environ) or -(-size // nodes)
    rank, local_rank = (whole_number(environ[name], name, 0) for name in ("SLURM_PROCID", "SLURM_LOCALID"))
    cpus = slurm.step_cpus(environ)
    outer = OuterRank("srun", rank, size, local_rank, local_size, cpus=cpus and max(cpus // local_size, 1))
    job, step = count_in(environ, "SLURM_JOB_ID", 0) or 0, int(environ["SLURM_STEP_ID"])
    identity = f"{job}.{step}.{environ.get('SLURM_RESTART_COUNT', '0')}"
    env = _variables(outer, identity, count_in(environ, "SLURM_NODEID", 0), nodes)
    # Job ids count up, so jobs that run at the same time get different ports, which a hash cannot promise.
    env["MASTER_PORT"] = str(FIRST_PORT + (job + step * _PORTS_BETWEEN_STEPS) % PORT_COUNT)
    if nodes > 1:
        env["MASTER_ADDR"] = hosts[0]
    return replace(outer, env=env)


def _variables(outer: OuterRank, identity: str, node: int | None = None, nodes: int | None = None) -> dict[str, str]:
    """torchrun's environment. MASTER_ADDR is left out where only rank 0 can know it."""
    digest = zlib.crc32(identity.encode(errors="replace"))
    variables = {
        "RANK": outer.rank,
        "WORLD_SIZE": outer.world_size,
        "LOCAL_RANK": outer.local_rank,
        "LOCAL_WORLD_SIZE": outer.local_world_size,
        "GROUP_RANK": outer.rank // outer.local_world_size if node is None else node,
        "GROUP_WORLD_SIZE": nodes or -(-outer.world_size // outer.local_world_size),
        "ROLE_NAME": "default",
        "ROLE_RANK": outer.rank,
        "ROLE_WORLD_SIZE": outer.world_size,
        "MASTER_PORT": FIRST_PORT + digest % PORT_COUNT,
        "TORCHELASTIC_RUN_ID": f"{outer.launcher}-{digest:08x}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if outer.local_world_size == outer.world_size:
        variables["MASTER_ADDR"] = "127.0.0.1"
    return {name: str(value) for name, value in variables.items()}
