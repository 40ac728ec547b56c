"""Grid Engine's allocation."""

from __future__ import annotations

import os
from collections.abc import Mapping

from cpulaunch.model import BatchJob
from cpulaunch.schedulers.hostlist import checked_host
from cpulaunch.schedulers.reading import (
    count_in,
    merge_slots,
    own_position,
    read_node_file,
    whole_number,
)


def in_job(environ: Mapping[str, str]) -> bool:
    """JOB_ID alone is too common a name to go by."""
    return bool(environ.get("JOB_ID")) and any(name in environ for name in ("NSLOTS", "PE_HOSTFILE"))


def read(environ: Mapping[str, str]) -> BatchJob:
    path = environ.get("PE_HOSTFILE", "")
    if not os.path.exists(path):  # no parallel environment, or not the job's first node
        alone = (count_in(environ, "NHOSTS") or 1) == 1
        return BatchJob("gridengine", environ["JOB_ID"], (), count_in(environ, "NSLOTS") if alone else None)
    hosts = merge_slots(read_node_file(path, "host file (PE_HOSTFILE)", _read_line), "PE_HOSTFILE")
    return BatchJob("gridengine", environ["JOB_ID"], hosts, hosts[own_position(hosts, environ) or 0].cpus)


def _read_line(line: str, where: str) -> tuple[str, int]:
    name, count, *_ = (*line.split(), "")  # then the queue and the processor range
    return checked_host(name, where), whole_number(count, f"{where}, slots")
