import ctypes
import platform
import sys

import pytest

from cpulaunch._hook.fast.mkl import library_returning_one
from cpulaunch.launch.hooks import hook_variables
from cpulaunch.planner.features import holds_mkl_back
from cpulaunch.probe.root import Root
from cpulaunch.probe.topology import online_cpus, read_machine

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="MKL is for x86-64")
# The hook alone, since the planner leaves it out on Intel's processors.
HOOK = hook_variables({"fast": {"use": ["fast_mkl"], "quiet": False}}, {})

MULTIPLIES = """
import torch
torch.ones(1, requires_grad=True).backward()
a, b = torch.randn(300, 500), torch.randn(500, 200)
print(((a @ b).double() - torch.from_numpy(a.double().numpy() @ b.double().numpy())).abs().max().item())
"""
ASKS = """
import ctypes, os
{before}
import torch
print(ctypes.CDLL(None).mkl_serv_intel_cpu_true())
print(*[line.split()[1] for line in open("/proc/self/maps") if "[stack]" in line])
"""


@pytest.mark.parametrize("names", [("a",), ("ab", "b", "a"), tuple(f"function_{n}" for n in range(300))])
def test_the_library_has_its_functions_and_no_others(tmp_path, names):
    (tmp_path / "one.so").write_bytes(library_returning_one(names, ("getter",)))
    library = ctypes.CDLL(str(tmp_path / "one.so"))
    assert [library[name]() for name in names] == [1] * len(names)
    library.getter.restype = ctypes.CFUNCTYPE(ctypes.c_int)
    assert library.getter()() == 1
    assert not hasattr(library, "function")


@pytest.mark.parametrize("before", ["", "del os.memfd_create"])
def test_the_answer_is_there_before_torch_and_the_stack_stays_unexecutable(launch, before):
    done = launch("-c", ASKS.format(before=before), command=[sys.executable], env=HOOK).succeeds()
    assert (done.out.split(), done.err) == (["1", "rw-p"], "")


def test_a_refusal_costs_one_line(launch):
    refuses = "import os; os.memfd_create = lambda name: os.open(name, os.O_RDONLY)"
    done = launch("-c", refuses + MULTIPLIES, command=[sys.executable], env=HOOK).succeeds()
    assert done.err.startswith("cpulaunch: --fast-mkl cannot load") and done.err.count("\n") == 1
    assert float(done.out) < 1e-3


def test_an_mkl_that_keeps_its_generic_kernels_costs_one_line(launch):
    says_no = "from _cpulaunch_hook.fast import mkl; mkl._RETURN_ONE = mkl._RETURN_ONE.replace(b'\\1', b'\\0')"
    done = launch("-c", says_no + MULTIPLIES, command=[sys.executable], env=HOOK).succeeds()
    assert done.err.startswith("cpulaunch: --fast-mkl has no effect: MKL 20") and done.err.count("\n") == 1


def test_on_amd_mkl_takes_its_vector_kernels_and_is_still_right(launch):
    if not holds_mkl_back(read_machine(Root(), online_cpus(Root()))):
        pytest.skip("needs an AMD processor")
    plain, fast = (
        launch(*flag, "job.py", script=MULTIPLIES, env={"MKL_VERBOSE": "1"}).succeeds().out for flag in ([], ["--fast"])
    )
    assert ("Vector Extensions" in plain, "Vector Extensions" in fast) == (False, True)
    assert float(fast.split()[-1]) < 1e-3
