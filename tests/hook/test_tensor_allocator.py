"""The allocator on its own, and under torch. test_memory.py has it in a cgroup."""

import subprocess
import sys
from pathlib import Path

import pytest

from cpulaunch._hook.defaults.tensor_allocator import LIBRARY

SCENARIOS = (
    "contents_survive_threads_and_forks",
    "a_repeated_step_has_no_page_faults",
    "one_off_blocks_go_back_at_once",
    "a_new_buffer_inherits_no_pages",
    "huge_pages_are_for_blocks_that_are_reused_in_full",
    "changing_shapes_are_bounded",
    "what_is_no_longer_needed_decays",
    "a_decay_between_steps_costs_the_next_nothing",
    "a_fork_gives_all_back",
    "past_the_allowance_nothing_is_kept_for_a_while",
    "a_shard_gets_no_pages_of_the_main_thread",
)
TRAINING = """
    import hashlib, resource, torch
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8 * 30 * 30, 7))
    for _ in range(3):
        net(torch.randn(9, 3, 32, 32)).square().sum().backward()
    digits = hashlib.sha256(b"".join(each.grad.numpy().tobytes() for each in net.parameters())).hexdigest()
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(10 << 20)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    try:
        torch.empty(1 << 60, dtype=torch.uint8)
    except RuntimeError as error:
        report("seen", [digits, str(error), faults])
"""


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_without_torch(scenario):
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("allocations.py"), scenario]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_torch_gives_the_same_digits_and_errors_without_page_faults(launch):
    *plain, plain_faults = launch("--allocator", "system", "job.py", script=TRAINING).succeeds().value("seen")
    *ours, faults = launch("job.py").succeeds().value("seen")
    assert ours == plain
    assert faults < 10 < plain_faults


def test_what_is_kept_outlasts_a_stop(launch):
    script = """
        import resource, torch
        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(10 << 20)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        for _ in range(5):
            faults()
        os.system(f"kill -STOP {os.getpid()}; sleep 3.2; kill -CONT {os.getpid()}; sleep 1")
        report("faults", faults())
    """
    assert launch("--no-huge-pages", "job.py", script=script).succeeds().value("faults") < 1000


OBJECTS = """
    import ctypes, threading, torch
    kept = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "cpulaunch_object_bytes")
    def tensors(count):
        return [torch.ones(2, requires_grad=True) * n for n in range(count)]
    seen = [kept.value]
    thread = threading.Thread(target=tensors, args=[5000])
    thread.start(), thread.join()
    seen.append(kept.value)
    tensors(5000)
    seen.append(kept.value)
    mine = tensors(5000)
    seen.append(kept.value)
    thread = threading.Thread(target=mine.clear)
    total = sum(x.sum().item() for x in mine)
    thread.start(), thread.join()
    report("seen", [*seen, total])
"""


def test_torchs_objects_are_kept_for_one_thread_within_a_bound(launch):
    first, after_a_thread, full, reused, total = launch("job.py", script=OBJECTS).succeeds().value("seen")
    assert after_a_thread == first
    assert reused < 200_000 < 500_000 < full <= 512 << 10
    assert total == 5000 * 4999


def test_a_jobs_own_operator_new_is_left_in_place(launch, tmp_path):
    (tmp_path / "own.c").write_text(
        "#include <stdlib.h>\n"
        "void *_Znwm(size_t n) { return (char *)malloc(n + 16) + 16; }\n"
        "void _ZdlPv(char *p) { if (p) free(p - 16); }\n"
    )
    subprocess.run(["gcc", "-shared", "-fPIC", "own.c", "-o", "own.so"], cwd=tmp_path, check=True)
    run = launch("job.py", script=OBJECTS, env={"LD_PRELOAD": str(tmp_path / "own.so")})
    assert run.succeeds().value("seen") == [0, 0, 0, 0, 5000 * 4999]


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("os.environ['MALLOC_TRIM_THRESHOLD_'] = '0'", "the job sets MALLOC_TRIM_THRESHOLD_"),
        ("ctypes.CDLL(find_spec('torch').origin.replace('__init__.py', 'lib/libc10.so'))", "does not call it"),
        ("sys.modules['_cpulaunch_hook.defaults.tensor_allocator'].LIBRARY += '.gone'", f"{LIBRARY}.gone"),
    ],
)
def test_where_it_cannot_act_it_says_so(launch, before, reason):
    script = f"import ctypes; from importlib.util import find_spec; {before}; import torch; print(torch.ones(9).sum())"
    run = launch("job.py", script=script).succeeds()
    assert run.out == "tensor(9.)\n"
    assert "the tensor allocator is off: " in run.err and reason in run.err
