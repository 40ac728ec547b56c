"""On a real Slurm with two nodes."""

import json
import re
import shlex
import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.batch import rigs
from tests.batch.support import CPULAUNCH, REPOSITORY, wait_for, write

pytestmark = rigs.shared_rig
# Both nodes have the same real CPUs, so two pinned ranks would share one.
TWO_NODES = ["--nodes", "2", "--threads", "1", "--ddp"]


@pytest.fixture(scope="module")
def rig():
    with rigs.running("slurm", "slurmctld", "slurmd", "munged", "sbatch") as enter:
        yield enter


@pytest.fixture
def login(rig, tmp_path):
    login = rigs.Login(rig, tmp_path, "slurm")
    write(tmp_path / "train.py", rigs.REPORTS_AND_SAVES)
    yield login
    login.run("scancel", "--me", "--full", "--signal", "KILL")


def final_record(login, job):
    wait_for(lambda: job not in login.run("squeue", "--noheader", "--format", "%i").split(), pause=0.5)
    return login.run("scontrol", "show", "job", job)


@pytest.mark.timeout(900)
def test_two_nodes_cross_two_walltimes_and_end_with_the_same_weights(login):
    job = login.train_across_two_walltimes(*TWO_NODES)
    assert "JobState=COMPLETED" in final_record(login, job)
    rigs.assert_weights_of_an_uninterrupted_run(login)


def test_name_and_arguments_arrive_unchanged(login):
    name = """it's "a" #1 \\ $HOME --qos=x"""
    script = write(login.folder / "show.py", "import os, sys; print([os.environ['SLURM_JOB_NAME'], *sys.argv[1:]])")
    job = login.batch("--name", name, "--mem", "1g", "--queue", "main", script, "a\n#SBATCH --nodes=9")
    assert "JobState=COMPLETED" in final_record(login, job)
    assert repr([name, "a\n#SBATCH --nodes=9"]) in login.log


def test_a_refused_submission_is_one_line(login):
    result = login.attempt(*CPULAUNCH, "batch", "--scheduler", "slurm", "--queue", "nowhere", "--submit", "train.py")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "invalid partition specified: nowhere" in result.stderr


def test_scancel_ends_the_chain(login):
    job = login.batch(*TWO_NODES, "--walltime", "1h", "--requeue", "3", "train.py")
    login.wait_for_log("up rank", 2)
    assert "rank 1 run 0 on n2" in login.log
    login.run("scancel", job)
    record = final_record(login, job)
    assert "JobState=CANCELLED" in record
    assert "Restarts=0" in record
    assert "saved" not in login.log


@pytest.mark.parametrize("queue", ["main", "spot"])
def test_preemption_warns_every_rank_and_restarts_once(login, queue):
    job = login.batch(*TWO_NODES, "--queue", queue, "--walltime", "1h", "--requeue", "3", "train.py")
    login.wait_for_log("up rank", 2)
    login.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert "Restarts=1" in final_record(login, job)
    for expected in ("saved rank 0 run 0", "saved rank 1 run 0", "up rank 0 run 1", "up rank 1 run 1"):
        assert login.log.count(expected) == 1, login.log


def test_one_cpulaunch_per_srun_task_requeues_once_after_all_have_saved(login):
    line = f"srun {shlex.join(CPULAUNCH)} --requeue 3 --margin 1m --python {sys.executable} train.py"
    options = ["--parsable", "--nodes=2", "--time=60", "--output=log", "--open-mode=append"]
    job = login.run("sbatch", *options, f"--wrap={line}")
    login.wait_for_log("up rank", 2)
    login.run("scancel", "--signal", "USR1", job)
    assert "Restarts=1" in final_record(login, job)
    assert login.log.index("saved rank 1 run 0") < login.log.index("requeued as job")
    assert login.log.count("run 1 on") == 2


@pytest.mark.timeout(900)
@pytest.mark.skipif(not all(map(find_spec, ["transformers", "lightning"])), reason="needs transformers and lightning")
def test_two_ranks_of_the_trainer_and_then_lightning_cross_walltimes_with_no_edit(login):
    """Job 0 is warned in the Trainer, and job 1 in Lightning. Job 2 ends both, and repeats them in one go."""
    source = """
        import itertools, os, time, torch, trainings
        job, ticks = int(os.environ["CPULAUNCH_RESTART_COUNT"]), itertools.count(1)
        def tick():
            if next(ticks) >= (3, 11, 99)[job]:
                print("slow in job", job, flush=True)
                while not os.path.exists(f"warned{job}"):
                    time.sleep(0.05)
                time.sleep(1)
        def train():
            torch.manual_seed(0)
            first = trainings.with_transformers(tick)
            return first, trainings.with_lightning(tick, num_nodes=2, devices=1, enable_progress_bar=False)[:-1]
        resumed, batches = train(), next(ticks) - 1
        print("same weights:", resumed == train(), "after", batches, "batches", flush=True)
    """
    shutil.copy(REPOSITORY / "tests/hook/walltime/trainings.py", login.folder)
    job = login.batch(*TWO_NODES, "--walltime", "1h", "--requeue", "3", write(login.folder / "both.py", source))
    for run in range(2):
        login.wait_for_log(f"slow in job {run}", seconds=400)
        login.run("scancel", "--batch", "--signal", "USR1", job)
        login.wait_for_log("sending SIGUSR1", run + 1)
        (login.folder / f"warned{run}").touch()
    login.wait_for_log("same weights", 2, seconds=400)
    record = final_record(login, job)
    assert "Restarts=2" in record and "JobState=COMPLETED" in record, login.log
    batches = re.findall(r"same weights: True after (\d+) batches", login.log)
    assert len(batches) == 2 and int(batches[0]) < 12, login.log
    assert (login.log.count("resuming at step"), login.log.count("restoring the finished training")) == (2, 1)
    assert "not saved" not in login.log and "last lines" not in login.log
    assert not [*login.folder.rglob("_cpulaunch"), *login.folder.glob("hpc_ckpt*")]


def test_a_handler_that_requeues_by_itself_is_not_doubled(login):
    own = 'os.system("scontrol requeue $SLURM_JOB_ID"); sys.exit(0)'
    write(login.folder / "train.py", rigs.REPORTS_AND_SAVES.replace("sys.exit(0)", own))
    job = login.batch("--walltime", "1h", "--requeue", "3", "train.py")
    login.wait_for_log("up rank")
    login.run("scancel", "--batch", "--signal", "USR1", job)
    assert "Restarts=1" in final_record(login, job)
    assert login.log.count("up rank") == 2


# A run goes on until runs have begun in two places.
SHARED_RUNS = """
    echo "$1 $(hostname)-${SLURM_ARRAY_TASK_ID:-}" >>started
    until [ "$(cut -d' ' -f2 started | sort -u | wc -l)" -ge 2 ]; do sleep 0.1; done
    [ "$1" != 3 ]
"""
TEN_RUNS = ["sweep", "--memory-per-run", "10m", "--param", "x=0,1,2,3,4,5,6,7,8,9"]


@pytest.mark.parametrize("spread", [["--array", "3"], ["--nodes", "2"]])
def test_the_tasks_of_an_array_or_the_nodes_of_a_job_do_each_run_once(login, spread):
    write(login.folder / "run.sh", SHARED_RUNS)
    login.batch(*spread, *TEN_RUNS, "run.sh", "{x}")
    wait_for(lambda: not login.run("squeue", "--noheader"), pause=0.5)
    started = [line.split() for line in (login.folder / "started").read_text().splitlines()]
    assert sorted(run for run, _ in started) == list("0123456789")
    runs = json.loads((login.folder / "sweeps/run/results.json").read_text())["runs"]
    assert [run["status"] for run in runs] == ["ok"] * 3 + ["failed"] + ["ok"] * 6
    assert {run["host"] for run in runs} == {"n1", "n2"}
    assert login.log.count("run 4 (x=3) exited with status 1") == 1


def test_a_sweep_on_two_nodes_is_requeued_and_goes_on_with_the_unfinished_runs(login):
    source = """
        import os, sys, time, cpulaunch
        x, restart = sys.argv[1], os.environ["CPULAUNCH_RESTART_COUNT"]
        with open("log", "a") as log:
            print(f"up {x} in job {restart}", file=log)
        while x != "0" and restart == "0" and not cpulaunch.should_stop():
            time.sleep(0.05)
        if x == "1":
            cpulaunch.done()
    """
    write(login.folder / "run.py", source)
    job = login.batch("--nodes=2", "--walltime=1h", "--requeue=3", *TEN_RUNS, "--cores-per-run=1", "run.py", "{x}")
    login.wait_for_log("in job 0", 5)
    login.run("scancel", "--batch", "--signal", "USR1", job)
    record = final_record(login, job)
    assert "Restarts=1" in record and "JobState=COMPLETED" in record
    assert sorted(re.findall(r"up (\d) in job 1", login.log)) == list("23456789"), login.log


def test_a_heterogeneous_job_uses_each_component_with_its_own_cpus(login):
    write(login.folder / "show.sh", 'echo "on $(hostname) $OMP_NUM_THREADS"; ' + SHARED_RUNS.replace("!= 3", "!= 9"))
    line = shlex.join([*CPULAUNCH, "sweep", "--memory-per-run=10m", "--param=x=1,2", "show.sh", "{x}"])
    components = ["-w", "n1", "-c", "1", ":", "-w", "n2", "-c", "2"]
    write(login.folder / "job.sh", f"#!/bin/bash\nexec {line} >log 2>&1\n")
    login.run("sbatch", *components, "job.sh")
    login.wait_for_log("2 ok; results")
    logs = sorted(path.read_text() for path in login.folder.glob("sweeps/show/logs/*.log"))
    assert logs == ["on n1 1\n", "on n2 2\n"]
