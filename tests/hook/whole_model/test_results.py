"""Under an acceleration a script gets, and saves, what it does under plain python."""

import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from cpulaunch.launch.hooks import hook_variables
from tests.running import CPULAUNCH, REPOSITORY, Run

IPEX_PYTHON = REPOSITORY / ".environments/ipex/bin/python"
FITTING = ("ordinary", "activation_checkpointing", "numpy_in_the_model", "buffer_from_an_activation")
NEAR = (*FITTING, "lazy_layers", "checkpoints", "exports", "one_off_error", "unhashable_module")
OPTIMIZERS = ("optimizers", "sparse_gradients", "scheduler_and_step_hooks")
OTHERS = ("compiled_by_the_script", "compiled_function_inside", "gradients_by_hand", "versions_after_a_step")
WIDTHS = ["default", *{"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}.get(torch.backends.cpu.get_cpu_capability(), [])]


class Outcomes:
    """The results of one run of scenarios.py, by the scenario's name."""

    def __init__(self, command, folder, *names, env=None):
        self.folder = folder
        words = Path(__file__).with_name("scenarios.py"), folder, *names
        self.err = Run(folder, 0, words, env=env, command=command).succeeds().err

    def __getitem__(self, name):
        result = pickle.loads((self.folder / name).read_bytes())
        assert "crash" not in result, result["crash"]
        return result

    def said(self, name):
        return (self.folder / f"{name}.said").read_text()


def assert_same(got, expected, tolerance, where):
    """The same keys, types, strides and values; numbers within `tolerance`."""
    assert type(got) is type(expected), where
    if isinstance(expected, np.ndarray):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=where)
    elif isinstance(expected, (dict, list)):
        keys = list if isinstance(expected, dict) else lambda items: range(len(items))
        assert keys(got) == keys(expected), where
        for key in keys(expected):
            assert_same(got[key], expected[key], tolerance, f"{where}[{key!r}]")
    else:
        assert got == expected, where


def assert_all_same(got, plain, names, tolerance=1e-4):
    for name in names:
        assert_same(got[name]["same"], plain[name]["same"], tolerance, where=name)


# Few tests with many checks each: every process of a parallel run pays for this fixture anew.
@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Outcomes([sys.executable], tmp_path_factory.mktemp("plain"))


def hooked(folder, use, *names, **env):
    """Past the planner, which would drop bf16 on a CPU that only emulates it."""
    variables = hook_variables({"whole_model": {"use": use, "quiet": False}}, {})
    return Outcomes([sys.executable], folder, *names, env={**variables, **env})


@pytest.mark.parametrize("width", WIDTHS)
def test_fast(plain, tmp_path, width):
    names = ["large_enough_for_the_kernels", "error_of_the_script", "checkpoints", *OPTIMIZERS]
    names += [*NEAR, *OTHERS] if width == WIDTHS[-1] else []  # these do not depend on the width
    fast = Outcomes([*CPULAUNCH, "--fast"], tmp_path, *set(names), env={"ATEN_CPU_CAPABILITY": width})
    assert_all_same(fast, plain, names)
    assert fast["large_enough_for_the_kernels"]["native_calls"] > 0
    assert [fast.said(name) for name in names] == [plain.said(name) for name in names]
    assert fast["error_of_the_script"]["error"] == plain["error_of_the_script"]["error"]
    assert b"cpulaunch" not in fast["checkpoints"]["pickle"]


def test_bf16(plain, tmp_path):
    bf16 = hooked(tmp_path, ["bf16"], *NEAR, "needs_fp32")
    assert_all_same(bf16, plain, NEAR, tolerance=0.06)
    assert [bf16[name]["inside"] for name in FITTING] == ["torch.bfloat16"] * len(FITTING)
    # The failed pass leaves no trace in weights, buffers, inputs, attributes or the generator.
    assert bf16["needs_fp32"]["inside"] == "torch.float32"
    assert_all_same(bf16, plain, ["needs_fp32"])
    assert "goes on without --bf16," in bf16.said("needs_fp32")


def test_compile_and_what_happens_without_a_compiler_or_ipex(plain, tmp_path):
    names = ("compilable", "second_order", "ordinary")
    missing = {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    job = hooked(tmp_path, ["compile", "ipex"], *names, **missing)
    assert_all_same(job, plain, names)
    assert (job["compilable"]["graphs"], job["second_order"]["graphs"]) == (1, 0)
    assert b"cpulaunch" not in job["compilable"]["pickle"]
    assert "goes on without --compile" in job.said("ordinary")
    if not find_spec("intel_extension_for_pytorch"):
        assert "--ipex is off: intel_extension_for_pytorch is not installed; pip install" in job.err


@pytest.mark.skipif(not IPEX_PYTHON.exists(), reason="run scripts/environments first")
def test_ipex(tmp_path_factory):
    names = (*OPTIMIZERS, "ordinary")
    plain = Outcomes([IPEX_PYTHON], tmp_path_factory.mktemp("plain"), *names)
    ipex = Outcomes([*CPULAUNCH, "--python", IPEX_PYTHON, "--ipex"], tmp_path_factory.mktemp("ipex"), *names)
    assert_all_same(ipex, plain, names)
    assert not any("cpulaunch:" in ipex.said(name) for name in names)
    assert ipex["scheduler_and_step_hooks"]["step_of_ipex"] and not plain["scheduler_and_step_hooks"]["step_of_ipex"]
