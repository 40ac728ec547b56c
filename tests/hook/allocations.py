"""Drives the tensor allocator as torch does, without torch: `python allocations.py SCENARIO`."""

import ctypes
import os
import random
import resource
import sys
import threading

from cpulaunch._hook.defaults.tensor_allocator import TensorAllocator

MB = 1 << 20
allocator = TensorAllocator()
allocator.load(huge_pages=True)
library = allocator._library
allocate, free = library._ZN3c109alloc_cpuEm, library._ZN3c108free_cpuEPv
allocate.restype, allocate.argtypes, free.argtypes = ctypes.c_void_p, [ctypes.c_size_t], [ctypes.c_void_p]
allocator.keep(0)
allocator.allow(1 << 40, 0)


def megabytes(name="Anonymous"):
    with open("/proc/self/smaps_rollup") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(name + ":")) / 1024


AT_START = megabytes()


def grown():
    return megabytes() - AT_START


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def step(*sizes):
    blocks = [ctypes.memset(allocate(size), 1, size) for size in sizes]
    for block in blocks:
        free(block)
    return blocks


def warm_up(*sizes):
    for _ in range(6):
        blocks = step(*sizes)
    assert grown() > 0.9 * sum(sizes) / MB
    return blocks


def churn(seed, count, shared):
    """Blocks keep their contents, whoever frees them and whatever is released around them."""
    chance = random.Random(seed)
    for _ in range(count):
        size, value = int(2 ** chance.uniform(0, 18 if chance.random() < 0.9 else 22.5)), chance.randrange(1, 256)
        block = allocate(size)
        assert block % 64 == 0
        shared.insert(chance.randrange(60), (ctypes.memset(block, value, size), size, value))
        if len(shared) > 60:
            block, size, value = shared.pop(chance.randrange(50))
            assert ctypes.string_at(block, size) == bytes([value]) * size
            free(block)
        if chance.random() < 0.003:
            chance.choice([allocator.trim, library.cpulaunch_decay, allocator.stay_local])()
            allocator._allow(chance.choice([0, 4 * MB, 1 << 40, 1 << 40, 1 << 40]))


def contents_survive_threads_and_forks():
    shared, failed = [], []
    threading.excepthook = failed.append
    threads = [threading.Thread(target=churn, args=(seed, 3000, shared)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for seed in range(5):
        if not (child := os.fork()):
            churn(seed, 300, shared)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    for thread in threads:
        thread.join()
    assert not failed


def a_repeated_step_has_no_page_faults():
    sizes = [100, 5000, 70_000, 3 * MB, 40 * MB] * 2
    warm_up(*sizes)
    before = faults()
    step(*sizes)
    assert faults() - before < 20


def one_off_blocks_go_back_at_once():
    step(*[8 * MB] * 10, 50 * MB)
    assert grown() < 2


def a_new_buffer_inherits_no_pages():
    warm_up(64 * MB)
    replay = allocate(50 * MB)
    for offset in range(0, 50 * MB, MB):
        ctypes.memset(replay + offset, 1, 1)
    assert grown() < 17


def huge_pages_are_for_blocks_that_are_reused_in_full():
    with open("/sys/kernel/mm/transparent_hugepage/enabled") as file:
        on_request = "[madvise]" in file.read()
    for _ in range(10):
        sparse = allocate(64 * MB)
        for offset in range(0, 64 * MB, MB):
            ctypes.memset(sparse + offset, 1, 1)
        free(sparse)
    step(20 * MB)
    assert grown() < 2 or not on_request
    warm_up(32 * MB)
    with open("/proc/self/smaps") as file:
        assert " hg" in file.read()


def changing_shapes_are_bounded():
    chance, peak = random.Random(0), 0
    for turn in range(150):
        sizes = [int(chance.uniform(0.02, 1) * (turn + 50) * 40_000) for _ in range(8)]
        step(*sizes)
        ctypes.memset(allocate(70_000), 1, 70_000)  # a survivor in between
        peak = max(peak, (sum(sizes) + turn * 70_000) / MB)
        assert grown() < 1.25 * peak + 10


def what_is_no_longer_needed_decays():
    warm_up(64 * MB)
    library.cpulaunch_decay()
    assert grown() > 60
    library.cpulaunch_decay()
    assert grown() < 10


def a_decay_between_steps_costs_the_next_nothing():
    warm_up(64 * MB)
    library.cpulaunch_decay()
    step(*[1000] * 100)  # new pages, at which the bound is checked
    assert grown() > 60


def a_fork_gives_all_back():
    warm_up(32 * MB, *[1000] * 8000)
    if not os.fork():
        os._exit(0)
    assert grown() < 3


def past_the_allowance_nothing_is_kept_for_a_while():
    ours = warm_up(32 * MB)
    allocator.allow(10 * MB, 0)
    for size in 5, 6, 7:  # what goes back counts no longer
        step(size * MB)
    assert warm_up(32 * MB) == ours
    step(50 * MB)
    assert grown() < 2
    allocator.allow(1 << 40, 0)
    assert step(32 * MB) != ours
    allocator._paused_until = 0
    allocator.allow(1 << 40, 0)
    assert step(32 * MB) == ours


def a_shard_gets_no_pages_of_the_main_thread():
    main, own = warm_up(8 * MB), []
    shard = threading.Thread(target=lambda: (allocator.stay_local(), own.extend(step(8 * MB))))
    shard.start()
    shard.join()
    assert own and own != main == step(8 * MB)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
