"""Our thread variables are defaults: scripts read them, and may set their own."""

import sys

from tests.running import CPUS, needs_two_cpus

pytestmark = needs_two_cpus
ON_TWO = ["--cpus", ",".join(map(str, CPUS[:2])), "--smt"]
READERS = """
    name, environ = "OMP_NUM_THREADS", os.environ
    if name not in environ or not os.getenv(name):
        environ[name] = "1"
    print(environ[name], environ.get(name, 1), os.getenv(name), dict(environ)[name], name in environ)
"""


def test_the_count_is_set_however_a_script_asks(launch):
    assert launch(*ON_TWO, "job.py", script=READERS).out == "2 2 2 2 True\n"


def test_a_scripts_default_wins_over_ours_but_not_over_the_users(launch):
    script = "print(os.environ.setdefault('OMP_NUM_THREADS', '1'))"
    assert launch(*ON_TWO, "job.py", script=script).out == "1\n"
    assert launch(*ON_TWO, "--threads", 2, "job.py").out == "2\n"
    assert launch(*ON_TWO, "job.py", env={"OMP_NUM_THREADS": "2"}).out == "2\n"


def test_our_other_variables_yield_with_it(launch):
    script = "os.environ.setdefault('OMP_NUM_THREADS', '1'); import numpy; print(os.environ.get('MKL_NUM_THREADS'))"
    run = launch(*ON_TWO, "job.py", script=script)
    assert run.out == "None\n"
    assert "the script's OMP_NUM_THREADS=1 wins over the planned 2" in run.err


def test_joblib_shares_out_the_cores(launch):
    script = """
        from joblib import Parallel, delayed
        names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
        print(Parallel(2)(delayed(os.getenv)(name) for name in names), os.environ[names[0]])
    """
    assert launch(*ON_TWO, "job.py", script=script).out == "['1', '1', '1'] 2\n"


def test_dask_shares_out_the_cores(launch):
    script = """
        from distributed import Client
        if __name__ == "__main__":
            with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
                names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
                report("seen", client.gather(client.map(os.getenv, names)))
    """
    assert launch(*ON_TWO, "job.py", script=script).value("seen") == ["1"] * 3


def test_a_nested_torchrun_shares_out_the_cores(launch):
    script = "import torch; report(f'threads{RANK}', torch.get_num_threads())"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    run = launch(*ON_TWO, *torchrun, "job.py", script=script).succeeds()
    assert [run.value("threads0"), run.value("threads1")] == [1, 1]


def test_lightning_shares_out_the_cores_unless_we_have(launch):
    script = """
        import torch
        from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
        _set_num_threads_if_needed(num_processes=2)
        print(torch.get_num_threads())
    """
    alone, as_a_rank = launch(*ON_TWO, "job.py", script=script), launch(*ON_TWO, "--ddp", 1, "job.py")
    assert (alone.out, as_a_rank.out[-2:]) == ("1\n", "2\n")


def test_a_child_with_a_narrower_mask_gets_fewer_threads_that_are_still_defaults(launch):
    show = "import numpy; print(os.environ['MKL_NUM_THREADS'], os.environ.setdefault('OMP_NUM_THREADS', '5'))"
    assert launch(*ON_TWO, "taskset", "-c", CPUS[1], sys.executable, "job.py", script=show).out == "1 5\n"
    assert launch(*ON_TWO, "job.py", script=f"os.sched_setaffinity(0, [{CPUS[1]}]); {show}").out == "1 5\n"


def test_a_forced_count_holds_against_a_library_or_a_line_says_that_it_has_not(launch):
    script = """
        import ctypes, torch
        openmp = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line))
        openmp.omp_set_num_threads(2)
        print(torch.get_num_threads())
        if sys.argv[1:]:
            torch.ones(1, requires_grad=True).sum().backward()
            print(torch.get_num_threads())
    """
    forced = ["--threads", 1, "--force-threads", "job.py"]
    training, inference = launch(*forced, "train", script=script), launch(*forced)
    assert training.out == "2\n1\n" and "a library has set 2 threads; back to 1" in training.err
    assert "a library has set 2 threads; no batch or step followed" in inference.err
