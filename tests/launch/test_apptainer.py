"""Jobs in a real Apptainer container, whose image has Python and torch and none of the host's files."""

import os
import signal
import textwrap

import pytest

from tests import conda
from tests.batch import rigs
from tests.launch.images import BINDS, build_sandbox
from tests.machines import write
from tests.running import REPOSITORY

pytestmark = pytest.mark.xdist_group("apptainer")

ARRIVED = """
    report("seen", {
        "features": sorted(name.split(".")[-1] for name in sys.modules if name.startswith("_cpulaunch_hook.")),
        "path": [path for path in sys.path if path.startswith(("/opt/site", "/mine"))],
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "preload": os.environ.get("LD_PRELOAD", ""),
    })
"""
TRAINS = """
    import torch
    signal.signal(signal.SIGTERM, lambda *_: (wait_for("go"), report(f"saved{RANK}"), sys.exit(3)))
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([[1.0 + RANK]])).backward()
    with torch.profiler.profile() as profile:
        torch.optim.Adam(model.parameters()).step()
    fused = any("fused" in event.name for event in profile.events())
    report(f"rank{RANK}", [model.module.weight.grad.item(), fused, os.path.exists("/.singularity.d")])
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_sandbox(tmp_path_factory.mktemp("image"), conda.environment("tools") / "bin/apptainer")


@pytest.fixture(autouse=True)
def _apptainer(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{conda.environment('tools')}/bin")
    monkeypatch.setenv("APPTAINER_BIND", BINDS)
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")  # root would ask for capabilities that a CI machine may lack


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("apptainer exec IMAGE /bin/python job.py", ["/opt/site"]),
        ("apptainer -q run --cleanenv IMAGE job.py", ["/opt/site"]),
        ("singularity exec --compat --bind HERE --pwd HERE IMAGE python job.py", ["/opt/site"]),
        ("apptainer exec --env PYTHONPATH=/mine IMAGE python job.py", ["/mine"]),
        ("job.sh", ["/mine"]),
    ],
)
def test_the_hook_and_the_plan_arrive_and_host_libraries_do_not(launch, tmp_path, image, line, path):
    write(tmp_path, {"job.sh": f"export APPTAINERENV_PYTHONPATH=/mine\napptainer exec -e {image} python3 job.py"})
    words = [{"IMAGE": image, "HERE": tmp_path}.get(word, word) for word in line.split()]
    run = launch("--threads", 3, "--workers", 1, "--allocator", "jemalloc", *words, script=ARRIVED).succeeds()
    seen = run.value("seen")
    assert {"loader", "memory", "threads"} <= set(seen.pop("features"))
    assert seen == {"path": path, "threads": "3", "preload": ""}
    assert "tensor allocator" in run.err and "--allocator jemalloc is off" in run.err
    assert all(said.startswith("cpulaunch:") for said in run.err.splitlines())


def test_a_container_that_we_cannot_see_gets_no_host_library(launch, tmp_path, image):
    write(tmp_path, {"job.sh": f"runner=apptainer\n$runner exec {image} python job.py"})
    run = launch("--allocator", "jemalloc", "job.sh", script=ARRIVED).succeeds()
    assert (run.value("seen")["preload"], "ld.so" in run.err) == ("", False)


def test_the_containers_thread_count_wins_and_is_named(launch, image):
    run = launch("apptainer", "exec", "--env", "OMP_NUM_THREADS=7", image, "python", "job.py", script=ARRIVED)
    assert run.value("seen")["threads"] == "7"
    assert "the container's OMP_NUM_THREADS=7 wins" in run.err


@pytest.mark.parametrize("cpulaunch_is", ["outside", "inside"])
def test_fast_ranks_train_together_and_save_on_a_signal(launch, image, cpulaunch_is):
    if cpulaunch_is == "outside":
        run = launch("--fast", "--ddp", 2, "apptainer", "exec", "--cleanenv", image, "python", "job.py", script=TRAINS)
    else:
        inside = ["--bind", f"{REPOSITORY}:/opt/cpulaunch", "--env", "PYTHONPATH=/opt/cpulaunch:/opt/site", image]
        command = ["apptainer", "exec", *inside, "python", "-m", "cpulaunch"]
        run = launch("--fast", "--ddp", 2, "job.py", script=TRAINS, command=command)
    assert run.value("rank0") == run.value("rank1") == [1.5, True, True]
    run.process.send_signal(signal.SIGTERM)
    run.touch("go")
    assert run.value("saved0") and run.value("saved1") and run.status == 3
    assert "has not reached" not in run.err
    run.leaves_nothing()


def test_a_slurm_job_runs_in_the_image_on_two_nodes_and_is_requeued(tmp_path, image):
    in_image = "    import _cpulaunch_hook.walltime, os; assert os.path.exists('/.singularity.d')"
    write(tmp_path, {"train.py": textwrap.dedent(in_image + rigs.REPORTS_AND_SAVES)})
    with rigs.running("slurm", "slurmctld", "slurmd", "munged", "sbatch") as enter:
        login = rigs.Login(enter, tmp_path, "slurm")
        flags = ["--nodes", "2", "--threads", "1", "--ddp", "--walltime", "1h", "--requeue", "1"]
        flags += ["--setup", f"export APPTAINER_BIND={BINDS} APPTAINER_NO_PRIVS=1"]
        job = login.batch(*flags, "--apptainer", image, "--python", "python3", "train.py")
        login.wait_for_log("up rank", 2)
        login.run("scancel", "--batch", "--signal", "USR1", job)
        login.wait_for_log("run 1 on", 2)
    assert login.log.count("saved rank") == 2


def test_the_watcher_counts_steps_in_the_image(launch, image):
    script = "import torch; [torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step() for _ in range(5)]"
    run = launch("--watch", "apptainer", "exec", image, "python", "job.py", script=script).succeeds()
    assert "verdict" in run.err and "no training step was seen" not in run.err
