"""Reads back the real masks of a running torch job's threads and children."""

import os
import sys

import pytest

from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import read_runtime
from tests.running import CPUS, needs_two_cpus

pytestmark = needs_two_cpus
TWO = CPUS[:2]
ON_TWO = ["--cpus", ",".join(map(str, TWO)), "--smt"]

EVERYTHING = """
    import multiprocessing, subprocess, threading, torch

    def child_mask(_):
        torch.ones(8).sum()
        return mask()

    if __name__ == "__main__":
        with multiprocessing.get_context("fork").Pool(1) as pool:
            seen = {"fork": pool.map(child_mask, [0])[0]}
        before = set(os.listdir("/proc/self/task"))
        torch.ones(1 << 20).exp()
        created = sorted(map(int, set(os.listdir("/proc/self/task")) - before))
        while len(mask(created[-1])) > 1:  # on a busy machine, pinning returns once the CPUs are free
            time.sleep(0.5)
        seen["main"], seen["compute"] = mask(), [mask(thread) for thread in created][-1]
        thread = threading.Thread(target=lambda: seen.update(thread=mask()))
        thread.start()
        thread.join()
        seen["subprocess"] = int(subprocess.check_output(["nproc"], env={"PATH": os.environ["PATH"]}))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen["spawn"] = pool.map(child_mask, [0])[0]
        report("seen", seen)
"""


@pytest.mark.parametrize(
    ("omp", "affinity"), [("gnu", "auto"), ("gnu", "compact"), ("llvm", "auto"), ("llvm", "compact")]
)
def test_compute_threads_are_pinned_and_nothing_inherits_it(launch, omp, affinity):
    if omp == "llvm" and not read_runtime(Root(), sys.executable, os.environ, [omp]).libraries:
        pytest.skip("LLVM's OpenMP is not installed")
    seen = launch(*ON_TWO, "--omp", omp, "--affinity", affinity, "job.py", script=EVERYTHING).value("seen")
    main = TWO if affinity == "auto" else TWO[:1]
    assert seen == {
        "main": main,
        "compute": TWO[1:],
        "thread": TWO,
        "subprocess": 2,
        "fork": TWO,
        "spawn": TWO,
    }


def test_loader_workers_land_on_their_cores_however_they_start(launch):
    script = """
        import torch
        class Masks(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): return mask()
        if __name__ == "__main__":
            loaders = [
                torch.utils.data.DataLoader(Masks(), None, num_workers=1, multiprocessing_context=method)
                for method in ("fork", "spawn", "forkserver")
            ]
            report("masks", [next(iter(loader)) for loader in loaders])
    """
    plan = launch("plan", "--json", "--loader-cores", 1)
    if plan.status:
        pytest.skip("needs two cores")
    loader_cpus = plan.json()["ranks"][0]["loader_cpus"]
    assert loader_cpus != CPUS
    assert launch("--loader-cores", 1, "job.py", script=script).value("masks") == [loader_cpus] * 3


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "os.environ['OMP_NUM_THREADS'] = '1'",
            "assert torch.get_num_threads() == 1; torch.set_num_threads(2)",
        ),
        ("", "torch.set_num_threads(3)"),
    ],
)
def test_pinning_yields_to_other_thread_counts(launch, before, after):
    script = f"""
        {before}
        import torch
        {after}
        torch.ones(1 << 20).exp()
        while any(len(mask(int(thread))) == 1 for thread in os.listdir("/proc/self/task")):
            time.sleep(0.05)
    """
    assert launch(*ON_TWO, "job.py", script=script).status == 0


def test_contended_threads_are_unpinned_and_stop_spinning(launch):
    script = """
        import torch
        def threads(): return [int(thread) for thread in os.listdir("/proc/self/task")]
        def sleeps():
            texts = [open(f"/proc/self/task/{thread}/status").read() for thread in threads()]
            return sum(int(text.split("voluntary_ctxt_switches:")[1].split()[0]) for text in texts)
        data = torch.ones(1 << 17)
        while True:
            before = sleeps()
            for _ in range(200):
                data.add_(1), sum(range(5000))
            if sleeps() - before > 100 and all(len(mask(thread)) == 2 for thread in threads()):
                break
    """
    for _ in range(3):
        launch(*ON_TWO, "sh", "-c", "while :; do :; done")
    assert launch(*ON_TWO, "job.py", script=script).status == 0


WRAPPER = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'job.py']))"


@pytest.mark.parametrize("wrapper_loads_torch", [False, True])
def test_behind_a_python_wrapper_the_training_is_pinned_or_says_that_it_is_not(launch, wrapper_loads_torch):
    script = "import torch; torch.nn.Linear(1, 1); print(mask())"
    wrapper = "import torch; " * wrapper_loads_torch + WRAPPER
    run = launch(*ON_TWO, "--affinity", "compact", sys.executable, "-c", wrapper, script=script).succeeds()
    assert run.out == f"{TWO if wrapper_loads_torch else TWO[:1]}\n"
    assert ("not pinned: a wrapper" in run.err) == wrapper_loads_torch


def test_torch_takes_more_threads_than_cores_when_asked(launch):
    script = "import torch; print(torch.get_num_threads())"
    assert launch("--threads", len(CPUS) + 1, "job.py", script=script).out == f"{len(CPUS) + 1}\n"


def test_gloo_threads_do_not_inherit_the_main_threads_cpu(launch):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        threads, gloo = [int(thread) for thread in os.listdir("/proc/self/task")], []
        while not gloo:  # they name themselves once they run
            gloo = [mask(thread) for thread in threads if "gloo" in open(f"/proc/self/task/{thread}/comm").read()]
        report("seen", [mask(), gloo])
    """
    main, gloo = launch(*ON_TWO, "--ddp", 1, "--affinity", "compact", "job.py", script=script).value("seen")
    assert main == TWO[:1]
    assert gloo == [TWO] * len(gloo)


@pytest.mark.parametrize("affinity", ["auto", "compact"])
def test_forks_and_python_threads_that_compute_share_no_pinned_cpu(launch, affinity):
    script = """
        import threading, torch
        def pins(): return [cpus for thread in os.listdir("/proc/self/task") if len(cpus := mask(int(thread))) == 1]
        def compute_until(done):
            torch.ones(1 << 20).exp()
            while not done():
                time.sleep(0.05)
        if not os.fork():
            compute_until(lambda: not pins())
            os._exit(0)
        assert os.wait()[1] == 0
        compute_until(pins)
        def no_doubles(): return len(found := pins()) == len(set(map(min, found)))
        thread = threading.Thread(target=compute_until, args=[no_doubles])
        thread.start()
        thread.join()
    """
    launch(*ON_TWO, "--affinity", affinity, "job.py", script=script).succeeds()
