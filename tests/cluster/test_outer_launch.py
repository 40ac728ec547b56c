"""Started once per rank by real torchrun, Open MPI and MPICH."""

import os
import sys

import psutil
import pytest

from tests.cluster.hosts import INTERFACE, need
from tests.cluster.runs import CPULAUNCH

OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
two_cores = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < max(2, psutil.cpu_count()), reason="needs two CPUs and no affinity mask"
)


def across_hosts(launcher, ssh, runs):
    need(f"mpirun.{launcher}")
    wrapper = runs.folder / "ssh"
    wrapper.write_text(f'#!/bin/sh\nsleep 1; exec {ssh} "$@"\n')  # the first host's rank is well ahead
    wrapper.chmod(0o755)
    if launcher == "mpich":
        return ["mpirun.mpich", "-launcher-exec", wrapper, "-hosts", "n1,n2", "-n", 2]
    options = ["--mca", "plm_rsh_agent", wrapper, "--mca", "oob_tcp_if_include", INTERFACE]
    return [*OPEN_MPI, *options, "-x", "HOME", "-H", "n1,n2", "-n", 2]


@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_mpi_ranks_on_two_hosts_find_their_master(runs, hosts, ssh, launcher):
    runs.script("report(f'rank{RANK}', dict(facts(), total=total()))")
    runs.start(*across_hosts(launcher, ssh, runs), *CPULAUNCH, "job.py", on=hosts.enter("n1")).succeeds()
    for rank, host in enumerate(["n1", "n2"]):
        seen = runs.value(f"rank{rank}")
        assert (seen["host"], seen["total"], seen["GROUP_RANK"]) == (host, 3, str(rank))
        assert (seen["MASTER_ADDR"], seen["GLOO_SOCKET_IFNAME"]) == ("10.91.0.1", INTERFACE)
    assert not list((runs.folder / "home").rglob("rendezvous/*"))


@two_cores
def test_one_task_per_host_with_ddp_launches_that_hosts_ranks(runs, hosts, ssh):
    runs.script("report(f'rank{RANK}', facts())")
    mpirun = across_hosts("openmpi", ssh, runs)
    runs.start(*mpirun, *CPULAUNCH, "--ddp", 2, "job.py", on=hosts.enter("n1")).succeeds()
    ranks = [runs.value(f"rank{rank}") for rank in range(4)]
    assert [(r["host"], r["WORLD_SIZE"]) for r in ranks] == [("n1", "4")] * 2 + [("n2", "4")] * 2
    assert not set(ranks[0]["cpus"]) & set(ranks[1]["cpus"])


@two_cores
@pytest.mark.parametrize(
    "launcher",
    [
        [*OPEN_MPI, "-n", 2],
        ["mpirun.mpich", "-n", 2],
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--no-python"],
    ],
    ids=["openmpi", "mpich", "torchrun"],
)
def test_ranks_on_one_host_share_it_and_spawn_nothing(runs, hosts, launcher):
    need(launcher[0])
    runs.script("report(f'rank{RANK}', facts())")
    (runs.folder / "remember-pid").write_text('STARTED_AS=$$ exec "$@"')
    runs.start(*launcher, "sh", "remember-pid", *CPULAUNCH, "job.py", on=hosts.enter("n1")).succeeds()
    first, second = runs.value("rank0"), runs.value("rank1")
    assert not set(first["cpus"]) & set(second["cpus"])
    assert first["MASTER_PORT"] == second["MASTER_PORT"]
    for rank in first, second:
        assert (rank["STARTED_AS"], rank["WORLD_SIZE"], rank["GLOO_SOCKET_IFNAME"]) == (
            str(rank["pid"]),
            "2",
            "lo",
        )
