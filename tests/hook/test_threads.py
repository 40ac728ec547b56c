"""Our thread variables are defaults: scripts read them, and may set their own."""

import pytest

from tests.running import CPUS, needs_two_cpus

pytestmark = needs_two_cpus
ON_TWO = ["--cpus", f"{CPUS[0]},{CPUS[1]}", "--smt"]
READ = "print(os.environ['OMP_NUM_THREADS'])"


def test_scripts_can_read_the_count_in_every_way(launch):
    script = """
        name, environ = "OMP_NUM_THREADS", os.environ
        print(environ[name], environ.get(name, 1), os.getenv(name), dict(environ)[name], name in environ)
    """
    assert launch(*ON_TWO, "job.py", script=script).out == "2 2 2 2 True\n"


@pytest.mark.parametrize(
    "default",
    [
        "os.environ.setdefault('OMP_NUM_THREADS', '1')",
        "if 'OMP_NUM_THREADS' not in os.environ: os.environ['OMP_NUM_THREADS'] = '1'",
    ],
)
def test_a_scripts_default_wins_over_ours_but_not_over_the_users(launch, default):
    script = f"{default}\n{READ}\nimport numpy; print(os.environ.get('MKL_NUM_THREADS'))"
    run = launch(*ON_TWO, "job.py", script=script)
    assert run.out == "1\nNone\n"
    assert "the script's OMP_NUM_THREADS=1 wins over the planned 2" in run.err
    assert launch(*ON_TWO, "--threads", 2, "job.py").out == "2\n2\n"
    assert launch(*ON_TWO, "job.py", env={"OMP_NUM_THREADS": "2"}).out == "2\n2\n"


def test_joblib_shares_out_the_cores(launch):
    script = """
        from joblib import Parallel, delayed
        names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
        print(Parallel(2)(delayed(os.getenv)(name) for name in names))
    """
    assert launch(*ON_TWO, "job.py", script=script).out == "['1', '1', '1']\n"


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
