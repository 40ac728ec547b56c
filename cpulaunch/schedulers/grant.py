"""Tells a launcher on one node of a larger job what its part is, since node files do not travel."""

from __future__ import annotations

import json
from collections.abc import Mapping

from cpulaunch.model import BatchJob, Host
from cpulaunch.schedulers.detect import JOB_IDS, NODE_GRANT


def node_grant(job: BatchJob | None, host: Host, environ: Mapping[str, str]) -> dict[str, str]:
    """The variable to add to `environ`."""
    fields = job and [job.scheduler, job.job_id, host.name, host.cpus, sorted(job.own_variables)]
    return {NODE_GRANT: _owner(environ) + json.dumps(fields)}


def has_node_grant(environ: Mapping[str, str]) -> bool:
    """Not in a job that a rank has submitted, although it inherits the variable."""
    return environ.get(NODE_GRANT, "").startswith(_owner(environ))


def read_node_grant(environ: Mapping[str, str]) -> BatchJob | None:
    fields = json.loads(environ[NODE_GRANT].removeprefix(_owner(environ)))
    if fields is None:
        return None
    scheduler, job_id, name, cpus, own_variables = fields
    return BatchJob(scheduler, job_id, (Host(name, cpus),), cpus, frozenset(own_variables))


def _owner(environ: Mapping[str, str]) -> str:
    return json.dumps([environ.get(name) for name in JOB_IDS])
