"""Which batch job this process runs in, and its part of this node."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace

from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.model import BatchJob, Host, Note
from cpulaunch.schedulers.hosts import own_name, own_position, whole_number
from cpulaunch.schedulers.registry import SCHEDULERS, named, present

# Tells a launcher on one node of a larger job what its part is, since node files do not travel.
NODE_GRANT = "CPULAUNCH_NODE_GRANT"


def read_batch(environ: Mapping[str, str], whole_node: bool = False, scheduler: str = "auto") -> BatchJob | None:
    if scheduler == "none":
        return None
    (job,) = read_node_grant(environ, warn=True) or [_choose(environ, scheduler)]
    if job is None:
        return None
    hosts = job.hosts or (Host(own_name(environ), job.cpus),)
    position = own_position(hosts, environ) or 0
    job = replace(job, hosts=(hosts[position], *hosts[:position], *hosts[position + 1 :]))
    return replace(job, cpus=None) if whole_node else named(job.scheduler).on_this_node(job, environ)


def _choose(environ: Mapping[str, str], wanted: str) -> BatchJob | None:
    only = None if wanted == "auto" else named(wanted)
    jobs, errors = [], []
    for scheduler in present(environ):
        if only in (None, scheduler) and scheduler.in_job(environ, named=only is not None):
            try:
                job = scheduler.allocation(environ)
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
    same_job = len({job.job_id.partition(".")[0] for job in jobs}) == 1 and not errors
    if same_job or (jobs and named(jobs[0].scheduler).is_nested(jobs[0], environ)):
        return jobs[0]
    here = [job for job in jobs if named(job.scheduler).has_this_host(job, environ)]
    if len(here) == 1:
        text = f"variables of several schedulers are set; following {here[0].scheduler}, whose job has this node"
        return replace(here[0], notes=(*here[0].notes, Note("two-schedulers", text, warning=True)))
    if errors:
        raise errors[0]
    names = " and ".join(f"{job.scheduler} job {job.job_id}" for job in jobs)
    raise UserError(f"the variables of {names} are set; say which job this is, like --scheduler {jobs[0].scheduler}")


def node_grant(job: BatchJob | None, host: Host, environ: Mapping[str, str]) -> dict[str, str]:
    """The variable to add to `environ` for that host's launcher."""
    fields = job and [job.scheduler, job.job_id, host.name, host.cpus, sorted(job.own_variables)]
    return {NODE_GRANT: json.dumps([_owner(environ), fields])}


def read_node_grant(environ: Mapping[str, str], warn: bool = False) -> list[BatchJob | None]:
    """The one grant, or none. A job that a rank has submitted inherits the variable, but not the grant."""
    if NODE_GRANT not in environ:
        return []
    try:
        owner, fields = json.loads(environ[NODE_GRANT])
        if owner != _owner(environ):
            return []
        if fields is None:
            return [None]
        scheduler, job_id, name, cpus, own_variables = fields
        named(scheduler)
        host = Host(str(name), None if cpus is None else whole_number(str(cpus), NODE_GRANT))
        return [BatchJob(scheduler, str(job_id), (host,), host.cpus, frozenset(own_variables))]
    except (ValueError, TypeError, AttributeError, RecursionError, UserError):
        if warn:
            say(f"ignoring {NODE_GRANT}, which is damaged; unset it")
        return []


def _owner(environ: Mapping[str, str]) -> list[str | None]:
    return [environ.get(entry.variables[0]) for entry in SCHEDULERS.values()]
