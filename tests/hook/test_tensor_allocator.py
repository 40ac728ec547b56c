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
