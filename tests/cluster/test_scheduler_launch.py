"""`cpulaunch --ddp` inside jobs of the schedulers that Debian lacks, with mocks for their launchers."""

import json
import shlex
import sys
from pathlib import Path

import pytest

SLOTS = ["n1", "n2"]
JOBS = {
    "torque": ("pbsdsh", {"PBS_JOBID": "12.server", "PBS_NODEFILE": "nodes", "PBS_NUM_PPN": "1"}),
    "openpbs": ("pbsdsh", {"PBS_JOBID": "12.server", "PBS_NODEFILE": "nodes", "NCPUS": "1"}),
    "lsf": ("blaunch", {"LSB_JOBID": "12", "LSB_MCPU_HOSTS": "n1 1 n2 1"}),
    "flux": ("flux", {"FLUX_URI": "local:///nowhere"}),
}


def job_environment(scheduler, runs, hosts):
    program, variables = JOBS[scheduler]
    setup = json.dumps([SLOTS, {host: hosts.enter(host) for host in SLOTS}])
    command = [sys.executable, str(Path(__file__).with_name("mock_launcher.py")), scheduler, setup]
    (runs.folder / "nodes").write_text("\n".join(SLOTS))
    path = runs.folder / "bin" / program
    path.parent.mkdir()
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    return {**variables, "PATH": f"{path.parent}:/usr/bin:/bin", "MODULE_LOADED": "a b"}


@pytest.mark.parametrize("scheduler", JOBS)
def test_one_line_uses_the_whole_allocation_and_keeps_the_status(runs, hosts, scheduler):
    runs.script("report(f'rank{RANK}', facts()); wait_for('rank0'); wait_for('rank1'); sys.exit(9 * RANK)")
    env = job_environment(scheduler, runs, hosts)
    run = runs.launch("--ddp", "1", "job.py", on=hosts.enter("n1"), env=env)
    assert run.status() == 9, run.errors
    for rank, host in enumerate(SLOTS):
        seen = runs.value(f"rank{rank}")
        assert (seen["host"], seen["WORLD_SIZE"]) == (host, "2")
        assert (seen["cwd"], seen["MODULE_LOADED"]) == (str(runs.folder), "a b")
        assert scheduler == "flux" or seen["OMP_NUM_THREADS"] == "1"
    assert not list((runs.folder / "home").rglob("rendezvous/*"))
    runs.expect_no_survivors()


def test_without_ddp_the_job_stays_one_process_and_hears_of_idle_nodes(runs, hosts):
    runs.script("report('seen', facts())")
    run = runs.launch("job.py", on=hosts.enter("n1"), env=job_environment("lsf", runs, hosts)).succeeds()
    seen = runs.value("seen")
    assert seen["pid"] == run.process.pid and "RANK" not in seen
    assert "1 of the 2 nodes of job 12 will sit idle; --ddp uses them all" in run.errors


def test_a_missing_launcher_is_named_before_anything_starts(runs, hosts):
    runs.script("report('seen')")
    run = runs.launch("--ddp", "job.py", on=hosts.enter("n1"), env={**JOBS["lsf"][1], "PATH": "/usr/bin:/bin"})
    assert run.status() == 2
    assert run.last_line.startswith("cpulaunch: blaunch starts the other nodes, and is not on PATH")
    runs.expect_no_survivors()
