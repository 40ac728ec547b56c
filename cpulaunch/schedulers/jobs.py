"""Chooses the scheduler whose job this is, and applies what holds for all of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from cpulaunch.errors import UserError
from cpulaunch.model import BatchJob, Host, Note
from cpulaunch.schedulers import flux, gridengine, lsf, pbs, slurm
from cpulaunch.schedulers.grant import has_node_grant, read_node_grant
from cpulaunch.schedulers.reading import own_name, own_position

Reader = Callable[[Mapping[str, str]], "BatchJob | None"]


def find_job(environ: Mapping[str, str], whole_node: bool, scheduler: str) -> BatchJob | None:
    job = read_node_grant(environ) if has_node_grant(environ) else _choose(environ, scheduler)
    if job is None:
        return None
    hosts = job.hosts or (Host(own_name(environ), job.cpus),)
    position = own_position(hosts, environ) or 0
    job = replace(job, hosts=(hosts[position], *hosts[:position], *hosts[position + 1 :]))
    if whole_node:
        return replace(job, cpus=None)
    return pbs.widen_torque_slots(job, environ) if job.scheduler == "torque" else job


def _readers(environ: Mapping[str, str], wanted: str) -> dict[str, Reader]:
    """Flux first, since it runs inside the others' jobs. Then Slurm, whose wrappers imitate the rest."""
    torque = wanted == "torque" or (wanted != "openpbs" and pbs.is_torque(environ))
    known: dict[str, tuple[object, Reader]] = {
        "flux": (environ.get("FLUX_URI"), flux.read),
        "slurm": (environ.get("SLURM_JOB_ID"), slurm.read),
        "torque": (environ.get("PBS_JOBID") and torque, pbs.read_torque),
        "openpbs": (environ.get("PBS_JOBID") and not torque, pbs.read_openpbs),
        "lsf": (environ.get("LSB_JOBID"), lsf.read),
        "gridengine": (gridengine.in_job(environ), gridengine.read),
    }
    return {name: reader for name, (present, reader) in known.items() if present and wanted in ("auto", name)}


def _choose(environ: Mapping[str, str], wanted: str) -> BatchJob | None:
    jobs, errors = [], []
    for reader in _readers(environ, wanted).values():
        try:
            job = reader(environ)
        except UserError as error:
            errors.append(error)
        else:
            jobs += [job] if job else []
    if len(jobs) + len(errors) > 1:
        return _settle(jobs, errors, environ)
    if errors:
        raise errors[0]
    return jobs[0] if jobs else None


def _settle(jobs: list[BatchJob], errors: list[UserError], environ: Mapping[str, str]) -> BatchJob:
    """Variables travel with `qsub -V`, so some may be another job's. The real one lists this host."""
    here = [job for job in jobs if _lists_this_host(job, environ)]
    same_job = len({job.job_id.partition(".")[0] for job in jobs}) == 1 and not errors
    if same_job or (jobs and jobs[0].scheduler == "flux" and (jobs[0] in here or "FLUX_JOB_ID" in environ)):
        return jobs[0]
    if len(here) == 1:
        text = f"variables of several schedulers are set; following {here[0].scheduler}, whose job has this node"
        return replace(here[0], notes=(*here[0].notes, Note("two-schedulers", text, warning=True)))
    if errors:
        raise errors[0]
    names = " and ".join(f"{job.scheduler} job {job.job_id}" for job in jobs)
    raise UserError(f"the variables of {names} are set; say which job this is, like --scheduler {jobs[0].scheduler}")


def _lists_this_host(job: BatchJob, environ: Mapping[str, str]) -> bool:
    """By hostname alone, since an inherited SLURMD_NODENAME would vouch for its own job."""
    listed = own_position(job.hosts, {}) is not None
    return listed and (job.scheduler not in ("torque", "openpbs") or bool(pbs.node_file_hosts(environ)))
