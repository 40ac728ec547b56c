"""LSF's allocation."""

from __future__ import annotations

from collections.abc import Mapping

from cpulaunch.errors import UserError, shown
from cpulaunch.model import BatchJob
from cpulaunch.schedulers.hostlist import checked_host
from cpulaunch.schedulers.reading import count_in, merge_slots, own_position, whole_number


def read(environ: Mapping[str, str]) -> BatchJob:
    source = "LSB_MCPU_HOSTS"
    words = environ.get(source, "").split()
    if len(words) % 2:
        raise UserError(f"{source}: {shown(environ[source])} is not pairs of a host and its slots, such as 'a 8 b 8'")
    slots = [(checked_host(name, source), whole_number(count, source)) for name, count in zip(words[::2], words[1::2])]
    slots = slots or [(checked_host(name, "LSB_HOSTS"), 1) for name in environ.get("LSB_HOSTS", "").split()]
    hosts = merge_slots(slots, source)
    cpus = hosts[own_position(hosts, environ) or 0].cpus if hosts else count_in(environ, "LSB_DJOB_NUMPROC")
    return BatchJob("lsf", environ["LSB_JOBID"], hosts, cpus)
