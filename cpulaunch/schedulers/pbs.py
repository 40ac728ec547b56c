"""The allocations of Torque and of OpenPBS (PBS Pro), which share their variables' names."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from cpulaunch.formatting import counted
from cpulaunch.model import BatchJob, Host, Note
from cpulaunch.schedulers.hostlist import checked_host
from cpulaunch.schedulers.reading import (
    count_in,
    merge_slots,
    own_name,
    own_position,
    query,
    read_node_file,
)

CPUSET_PATH = "/proc/self/cpuset"
_TORQUE_VARIABLES = ("PBS_NUM_PPN", "PBS_NUM_NODES", "PBS_NP", "PBS_VNODENUM")


def is_torque(environ: Mapping[str, str]) -> bool:
    return "TORQUE" in environ.get("PBS_VERSION", "").upper() or any(name in environ for name in _TORQUE_VARIABLES)


def node_file_hosts(environ: Mapping[str, str]) -> list[str]:
    """A name for each line. Empty on the job's other nodes, where the file does not exist."""
    path = environ.get("PBS_NODEFILE", "")
    if not os.path.exists(path):
        return []
    return read_node_file(path, "node file (PBS_NODEFILE)", checked_host)


def read_torque(environ: Mapping[str, str]) -> BatchJob:
    hosts = merge_slots(Counter(node_file_hosts(environ)).items(), "PBS_NODEFILE")
    hosts = hosts or (Host(own_name(environ), count_in(environ, "PBS_NUM_PPN")),)
    return BatchJob("torque", environ["PBS_JOBID"], hosts, hosts[own_position(hosts, environ) or 0].cpus)


def widen_torque_slots(job: BatchJob, environ: Mapping[str, str]) -> BatchJob:
    """Torque counts slots, and some sites hand out a node of 56 cores as two of them."""
    if job.cpus is None or job.cpus >= (os.cpu_count() or 1):
        return job
    slots = counted(job.cpus, "slot")
    if _has_cpuset(job.job_id):
        note = Note("torque-cpuset", f"Torque grants {slots} and a cpuset: using the cpuset")
    elif holds_every_slot(query(environ, "pbsnodes", job.hosts[0].name) or "", job.job_id):
        note = Note("torque-whole-node", f"pbsnodes shows that this job's {slots} are the whole node: using all of it")
    else:
        text = f"keeping to the {slots} that Torque granted; if the node is yours alone, add --whole-node"
        return replace(job, notes=(*job.notes, Note("torque-slots", text, warning=True)))
    return replace(job, cpus=None, notes=(*job.notes, note))


def _has_cpuset(job_id: str) -> bool:
    try:
        with open(CPUSET_PATH) as file:
            return any(_same_job(part, job_id) for part in file.read().strip().split("/"))
    except OSError:
        return False


def _same_job(one: str, other: str) -> bool:
    """By number, since the server's name after it may be cut short."""
    return one.partition(".")[0] == other.partition(".")[0]


def holds_every_slot(report: str, job_id: str) -> bool:
    """`report` is what pbsnodes prints for one node: `np = 4` and `jobs = 0-1,3/12.srv, 2/13.srv`."""
    total = re.search(r"^\s*np = ([0-9]{1,6})\s*$", report, re.MULTILINE)
    jobs = re.search(r"^\s*jobs = (.*)$", report, re.MULTILINE)
    if not total or not jobs:
        return False
    held = 0
    for spans, owner in re.findall(r"([0-9][0-9,-]*)/([^,\s]+)", jobs[1]):
        if not _same_job(owner, job_id):
            return False
        held += sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans))
    return held >= int(total[1]) > 0


def read_openpbs(environ: Mapping[str, str]) -> BatchJob:
    """The node file has a line per MPI process or chunk, and NCPUS tells only of the first."""
    job_id, lines, ncpus = environ["PBS_JOBID"], node_file_hosts(environ), count_in(environ, "NCPUS")
    listed = merge_slots(Counter(lines).items(), "PBS_NODEFILE")
    exact = _exec_hosts(query(environ, "qstat", "-f", job_id) or "") if len(lines) > 1 else {}
    hosts = tuple(
        Host(name, exact.get(name.partition(".")[0].lower()) or max(count or 1, ncpus or 1)) for name, count in listed
    )
    hosts = hosts or (Host(own_name(environ), ncpus),)
    threads_are_theirs = ncpus is not None and environ.get("OMP_NUM_THREADS") == environ["NCPUS"]
    own_variables = frozenset({"OMP_NUM_THREADS"} if threads_are_theirs else ())
    return BatchJob("openpbs", job_id, hosts, hosts[own_position(hosts, environ) or 0].cpus, own_variables)


def _exec_hosts(report: str) -> dict[str, int]:
    """CPUs by short host name, from `exec_host = n1/0*8+n2/0*8` in qstat's folded lines."""
    found = re.search(r"^\s*exec_host = (\S+)", report.replace("\n\t", ""), re.MULTILINE)
    cpus: dict[str, int] = {}
    for name, count in re.findall(r"([\w-]+)[\w.:-]*/\d+(?:\*(\d+))?", found[1] if found else ""):
        cpus[name.lower()] = cpus.get(name.lower(), 0) + int(count or 1)
    return cpus
