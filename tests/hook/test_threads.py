"""Our thread variables are defaults: scripts read them, and may set their own."""

from tests.running import CPUS, needs_two_cpus

pytestmark = needs_two_cpus
ON_TWO = ["--cpus", ",".join(map(str, CPUS[:2])), "--smt"]
READERS = """
    name, environ, shown = "OMP_NUM_THREADS", os.environ, {}
    print(environ[name], environ.get(name, 1), os.getenv(name), dict(environ)[name], name in environ)
    def log():
        shown[name] = os.environ.get(name)
    def require():
        if "OMP_NUM_THREADS" not in os.environ:
            raise SystemExit("unset")
    def show_then_set():
        print(shown[name], os.getenv("OMP_NUM_THREADS"))
        os.environ["OMP_NUM_THREADS"] = "1"
    log(), require(), show_then_set()
"""
DEFAULTS = """
    statements = [
        "os.environ.setdefault('OMP_NUM_THREADS', '1')",
        "if 'OMP_NUM_THREADS' not in os.environ: print(end=''); os.environ['OMP_NUM_THREADS'] = '1'",
        "if not os.environ.get('OMP_NUM_THREADS'): os.environ['OMP_NUM_THREADS'] = '1'",
        "old = os.getenv('OMP_NUM_THREADS')\\nif old is None: os.environ['OMP_NUM_THREADS'] = '1'",
        "os.environ['OMP_NUM_THREADS'] = os.environ.get('OMP_NUM_THREADS', '1')",
        "for name in ('MKL_NUM_THREADS', 'OMP_NUM_THREADS'): os.environ[name] = os.getenv(name, '1')",
        "if 'OMP_NUM_THREADS' not in os.environ: library.set_num_threads(1)",
    ]
    class library:
        def set_num_threads(count): os.environ["OMP_NUM_THREADS"] = str(count)
    for statement in statements:
        os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
        exec(statement)
        print(os.environ["OMP_NUM_THREADS"], end="")
"""


def test_scripts_can_read_the_count_in_every_way(launch):
    assert launch(*ON_TWO, "job.py", script=READERS).out == "2 2 2 2 True\n2 2\n"


def test_a_scripts_default_wins_over_ours_but_not_over_the_users(launch):
    assert launch(*ON_TWO, "job.py", script=DEFAULTS).out == "1" * 7
    assert launch(*ON_TWO, "--threads", 2, "job.py").out == "2" * 7
    assert launch(*ON_TWO, "job.py", env={"OMP_NUM_THREADS": "2"}).out == "2" * 7


def test_our_other_variables_yield_with_it(launch):
    script = "os.environ.setdefault('OMP_NUM_THREADS', '1'); import numpy; print(os.environ.get('MKL_NUM_THREADS'))"
    run = launch(*ON_TWO, "job.py", script=script)
    assert run.out == "None\n"
    assert "the script's OMP_NUM_THREADS=1 wins over the planned 2" in run.err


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
