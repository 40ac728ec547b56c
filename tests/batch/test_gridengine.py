"""On a real Grid Engine with two hosts."""

import shlex

import pytest

from tests.batch import rigs
from tests.batch.support import CPULAUNCH, wait_for, write

pytestmark = rigs.shared_rig
TWO_NODES = ["--nodes", "2", "--pe", "spread", "--ddp"]


@pytest.fixture(scope="module")
def rig():
    with rigs.running("gridengine", "sge_qmaster", "sge_execd", "qconf") as enter:
        yield enter


@pytest.fixture
def login(rig, tmp_path):
    login = rigs.Login(rig, tmp_path, "gridengine")
    write(tmp_path / "train.py", rigs.REPORTS_AND_SAVES)
    yield login
    login.attempt("qdel", "-u", "*")


def wait_until_gone(login, job):
    wait_for(lambda: login.attempt("qstat", "-j", job).returncode, pause=0.5)


@pytest.mark.timeout(900)
def test_two_nodes_cross_two_walltimes_and_end_with_the_same_weights(login):
    job = login.train_across_two_walltimes(*TWO_NODES)
    wait_until_gone(login, job)
    rigs.assert_weights_of_an_uninterrupted_run(login)


def test_qdel_ends_the_chain(login):
    job = login.batch(
        *TWO_NODES, "--name", "a.b+c=d%e,f-g", "--mem", "1m", "--walltime", "1h", "--requeue", "3", "train.py"
    )
    login.wait_for_log("up rank", 2)
    assert " on n1" in login.log
    assert " on n2" in login.log
    assert "a.b+c=d%e,f-g" in login.run("qstat", "-j", job)
    login.run("qdel", job)
    wait_until_gone(login, job)
    assert "run 1" not in login.log
    assert "requeued" not in login.log


def test_own_job_script_does_not_go_on_until_the_training_is_finished(login):
    write(
        login.folder / "train.py",
        "import os, time; time.sleep(600 * (os.environ['CPULAUNCH_RESTART_COUNT'] == '0'))",
    )
    launch = f"{shlex.join(CPULAUNCH)} --requeue 3 --margin 10m --walltime 10m8s train.py"
    write(login.folder / "job.sh", f"export HOME=$PWD\n{launch}\necho next line\n")
    wait_until_gone(login, login.run("qsub", "-terse", "-cwd", "-j", "y", "-o", "log", "-r", "y", "job.sh"))
    assert "restart 1 of at most 3" in login.log
    assert login.log.count("next line") == 1


def test_a_refused_submission_is_one_line(login):
    result = login.attempt(
        *CPULAUNCH, "batch", "--scheduler", "gridengine", "--queue", "nowhere", "--submit", "train.py"
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert 'unknown queue "nowhere"' in result.stderr
