"""Jobs in a real memory cgroup."""

import re
import sys

import pytest

from cpulaunch._hook.defaults.tensor_allocator import LIBRARY
from tests import cgroups

LIMIT = 1000 << 20

# Frees 550 MB in blocks that small survivors keep apart, then needs 750 MB in one piece.
FRAGMENTING = """
    import numpy
    blocks, survivors = [], []
    for _ in range(14):
        blocks.append(bytearray(b"x") * (40 << 20))
        survivors.append(bytearray(100_000))
    del blocks
    time.sleep(0.5)
    whole = bytearray(b"x") * (750 << 20)
"""


# Each ends with about 600 MB more than torch's own, after steps that leave 250 MB of tensors to keep.
JUST_FITTING = """
    import multiprocessing, numpy, torch
    MB = 1 << 20
    def ones(megabytes): return torch.ones(megabytes * MB, dtype=torch.uint8)
    def train():
        for _ in range(4):
            activations = [ones(50) for _ in range(5)]
            del activations

    def replay_buffers():
        zeros = [numpy.zeros(2 * MB, "uint8") for _ in range(1000)]
        tensors = [torch.empty(20, 10 * MB, dtype=torch.uint8) for _ in range(10)]
        for buffer in zeros: buffer[:100] = 1
        for buffer in tensors: buffer[:, :100] = 1
        ones(580)
    def growing_array():
        array = bytearray()
        for _ in range(60): array += bytes(10 * MB)
    def growing_tensor():
        tensor = ones(50)
        for _ in range(6): tensor = torch.cat([tensor, ones(40)])
    def work(barrier):
        block = ones(190)
        barrier.wait()
    def forked_workers():
        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(3, timeout=100)
        workers = [fork.Process(target=work, args=[barrier]) for _ in range(3)]
        for worker in workers: worker.start()
        for worker in workers: worker.join()
        assert not any(worker.exitcode for worker in workers)
    def one_off_tensor(): ones(600)
    def one_off_array(): numpy.ones(600 * MB, "uint8")
    def one_call_that_holds_the_gil(): b"x" * (600 * MB)

    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        if not os.fork():  # each starts afresh, for the price of one import
            train()
            print(name, int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // MB, flush=True)
            globals()[name]()
            os._exit(0)
        assert os.wait()[1] == 0, name
"""
JOBS = re.findall(r"def (\w+_\w+)\(\)", JUST_FITTING)


@pytest.fixture
def limited():
    with cgroups.limited(megabytes=LIMIT >> 20) as prefix:
        yield prefix


def test_jobs_that_just_fit_under_plain_python_fit(launch):
    def resident_before_each(**how):
        with cgroups.limited(megabytes=820) as prefix:
            run = launch("job.py", *JOBS, script=JUST_FITTING, prefix=prefix, **how).succeeds()
        return [int(line.split()[1]) for line in run.out.splitlines()]

    plain, ours = resident_before_each(command=[sys.executable]), resident_before_each()
    assert len(ours) == len(JOBS) == 7
    assert all(kept > before + 200 for before, kept in zip(plain, ours, strict=True)), (plain, ours)


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc", "tcmalloc", "mimalloc"])
def test_a_job_that_fits_under_plain_python_fits_with_a_tuned_malloc(limited, launch, allocator):
    launch("job.py", script=FRAGMENTING, prefix=limited, command=[sys.executable]).succeeds()
    run = launch("--allocator", allocator, "job.py", prefix=limited)
    if "not installed" in run.err:
        pytest.skip(f"{allocator} is not installed")
    assert run.status == 0, run.err


def test_a_large_buffer_grows_without_a_second_copy(limited, launch):
    script = """
        import numpy
        buffer, neighbour = bytearray(b"x") * (550 << 20), bytearray(30 << 20)
        buffer += bytes(80 << 20)
    """
    assert launch("--allocator", "glibc", "job.py", script=script, prefix=limited).status == 0


def test_zeros_that_are_never_written_cost_nothing(limited, launch):
    script = f"import numpy; replay = numpy.zeros({2 * LIMIT}, 'uint8'); replay[:1000] = 1"
    assert launch("--allocator", "glibc", "job.py", script=script, prefix=limited).status == 0


def test_ulimits_count_too(launch):
    assert launch("plan", "--json", prefix=["prlimit", f"--as={1 << 36}"]).json()["allocator"] == "system"
    assert launch("topo", "--json", prefix=["prlimit", f"--rss={LIMIT}"]).json()["memory_limit"] == LIMIT


def test_without_the_guard_that_job_would_be_killed(limited, launch):
    unguarded = "    import _cpulaunch_hook.defaults.memory as memory; memory.repeat = lambda task: None"
    assert launch("--allocator", "glibc", "job.py", script=unguarded + FRAGMENTING, prefix=limited).status == 137


@pytest.mark.parametrize("allocator", ["glibc", "tcmalloc"])
def test_without_the_hook_nothing_is_kept(limited, launch, allocator):
    launch("--allocator", allocator, sys.executable, "-E", "job.py", script=FRAGMENTING, prefix=limited).succeeds()


@pytest.mark.parametrize("allocator", ["glibc", "tcmalloc", "jemalloc"])
def test_freed_blocks_are_used_again_without_page_faults(launch, allocator):
    script = """
        import numpy, resource
        def faults(): return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(30):
            before = faults()
            bytearray(b"x") * (64 << 20)
            print(faults() - before)
    """
    counts = list(map(int, launch("--allocator", allocator, "--no-huge-pages", "job.py", script=script).out.split()))
    assert sum(counts[2:]) < counts[0] / 2


def test_a_freed_tensors_place_is_used_again_though_small_objects_outlive_it(launch):
    script = """
        import ctypes, torch
        malloc = ctypes.CDLL(None).malloc
        def places():
            tensors = [(torch.empty(1 << 18), [*map(malloc, (24, 40, 56, 72, 88, 200))]) for _ in range(1500)]
            return {tensor.data_ptr() >> 20 for tensor, _ in tensors}
        torch.nn.Linear(1, 1)
        print(len(places() | places() | places()))
    """
    assert int(launch("--allocator", "glibc", "job.py", script=script).out) < 1.1 * 1500


def test_an_oom_kill_of_a_rank_is_named(limited, launch):
    script = f"bytearray(b'x') * {2 * LIMIT} if RANK else time.sleep(600)"
    run = launch("--ddp", 2, "job.py", script=script, prefix=limited)
    assert run.status == 137
    assert "rank 1 was killed by SIGKILL: out of memory" in run.err


def test_mimalloc_keeps_nothing_once_memory_is_tight(launch):
    script = """
        import numpy
        from _cpulaunch_hook.defaults import memory
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        def kept():
            before, blocks = resident(), [(bytearray(b"x") * (1 << 20), bytearray(100_000)) for _ in range(100)]
            survivors = [small for _, small in blocks]
            del blocks
            return resident() - before
        if sys.argv[1:]:
            memory._allocator.stop_keeping()
        print(kept())
    """
    words = ["--allocator", "mimalloc", "--no-huge-pages", "job.py"]
    assert int(launch(*words, "tight", script=script).succeeds().out) < 40 < int(launch(*words).out)


def test_a_preload_that_does_not_act_is_named(launch, tmp_path):
    """conda-forge builds mimalloc so: it loads, and leaves malloc to the C library."""
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libjemalloc.so").symlink_to(LIBRARY)
    (tmp_path / "torch.py").touch()
    inert = {"LD_LIBRARY_PATH": str(tmp_path / "lib")}
    run = launch("--allocator", "jemalloc", "job.py", script="import torch", env=inert).succeeds()
    assert "--allocator jemalloc does not act: this build does not provide posix_memalign" in run.err
    run = launch("--allocator", "tcmalloc", "env", "LD_PRELOAD=", sys.executable, "job.py").succeeds()
    assert "--allocator tcmalloc does not act: the job has replaced LD_PRELOAD" in run.err
    assert "does not act" not in launch("--allocator", "tcmalloc", "--omp", "llvm", "job.py").succeeds().err
