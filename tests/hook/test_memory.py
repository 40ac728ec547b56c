"""Jobs in a real memory cgroup."""

import os
import sys
from pathlib import Path

import pytest

from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.root import Root
from tests.running import wait_until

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


@pytest.fixture
def limited(tmp_path):
    """A command prefix that runs in a new cgroup below ours."""
    parents = Cgroups(Root()).folders("memory")
    folder = Path(parents[0] if parents else "/nonexistent", f"cpulaunch-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("cannot make a memory cgroup")
    try:
        files = [folder / name for name in ("memory.max", "memory.limit_in_bytes") if (folder / name).exists()]
        if not files or len(Path("/proc/swaps").read_text().splitlines()) > 1:
            pytest.skip("needs the memory controller, and no swap")
        files[0].write_text(str(LIMIT))
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', folder]
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
        folder.rmdir()


@pytest.mark.parametrize("allocator", ["auto", "jemalloc", "tcmalloc", "mimalloc"])
def test_a_job_that_fits_under_plain_python_fits(limited, launch, allocator):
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
    assert launch("job.py", script=script, prefix=limited).status == 0


def test_zeros_that_are_never_written_cost_nothing(limited, launch):
    script = f"import numpy; replay = numpy.zeros({2 * LIMIT}, 'uint8'); replay[:1000] = 1"
    assert launch("job.py", script=script, prefix=limited).status == 0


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
    assert int(launch("job.py", script=script).out) < 1.1 * 1500


def test_an_oom_kill_of_a_rank_is_named(limited, launch):
    script = f"bytearray(b'x') * {2 * LIMIT} if RANK else time.sleep(600)"
    run = launch("--ddp", 2, "job.py", script=script, prefix=limited)
    assert run.status == 137
    assert "rank 1 was killed by SIGKILL: out of memory" in run.err
