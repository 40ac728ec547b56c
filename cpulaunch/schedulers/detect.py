"""Which batch job or outer launcher this process runs under. Outside of both, nothing more is imported."""

from __future__ import annotations

from collections.abc import Mapping

from cpulaunch.model import BatchJob, OuterRank

# Set for a launcher that was given one node of a larger job: see `grant`.
NODE_GRANT = "CPULAUNCH_NODE_GRANT"

JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
_JOB_VARIABLES = (*JOB_IDS, "FLUX_URI", NODE_GRANT)
_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "FLUX_TASK_RANK", "SLURM_STEP_ID")


def read_batch(environ: Mapping[str, str], whole_node: bool = False, scheduler: str = "auto") -> BatchJob | None:
    if scheduler == "none" or not any(name in environ for name in _JOB_VARIABLES):
        return None
    from cpulaunch.schedulers.jobs import find_job

    return find_job(environ, whole_node, scheduler)


def read_outer_rank(environ: Mapping[str, str]) -> OuterRank | None:
    """None too for the only task of a launcher, which stays a plain process."""
    if not any(name in environ for name in _RANK_VARIABLES):
        return None
    from cpulaunch.schedulers.outer import find_rank

    return find_rank(environ)
