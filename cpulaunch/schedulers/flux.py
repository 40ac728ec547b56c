"""Flux's allocation. Flux binds what it starts, so the affinity mask is the grant."""

from __future__ import annotations

import os
from collections.abc import Mapping

from cpulaunch.model import BatchJob, Host
from cpulaunch.schedulers.hostlist import expand
from cpulaunch.schedulers.reading import query


def read(environ: Mapping[str, str]) -> BatchJob | None:
    if environ.get("FLUX_JOB_ID"):  # a task of `flux run`
        return BatchJob("flux", environ["FLUX_JOB_ID"], (), None)
    # A batch script is the first program of a Flux instance of its own, and has no variables but FLUX_URI.
    job_id = query(environ, "flux", "getattr", "jobid")
    if not job_id and query(environ, "flux", "getattr", "security.owner") != str(os.getuid()):
        return None  # the whole cluster's instance, seen from a login node
    names = query(environ, "flux", "getattr", "hostlist")
    hosts = dict.fromkeys(expand(names, "flux getattr hostlist")) if names else {}
    return BatchJob("flux", job_id or "", tuple(Host(name, None) for name in hosts), None)
