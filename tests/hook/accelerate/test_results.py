"""Under an acceleration a script gets, and saves, what it does under plain python."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cpulaunch.launch.hooks import hook_variables

from .support import CPULAUNCH, Outcomes, assert_same, run

IPEX_PYTHON = os.environ.get("IPEX_PYTHON")
FP32 = "torch.float32"
FITTING = ("view_in_the_model", "activation_checkpointing", "numpy_in_the_model", "buffer_from_an_activation")
NEED_THE_USUAL_LAYOUT = (
    "write_through_a_view",
    "view_in_torchscript",
    "layout_checked_in_a_later_step",
    "layout_checked_after_changing_the_input",
    "assumes_the_usual_layout",
)
OTHERS = (
    "view_in_the_script",
    "write_through_a_view_in_inference",
    "lazy_layers",
    "exports",
    "scheduler_and_step_hooks",
    "compiled_by_the_script",
    "compiled_function_inside",
    "one_off_error",
    "unhashable_module",
    "kept_by_hooks_and_attributes",
    "gradients_by_hand",
    "random_models",
    "versions_after_a_step",
)
FUSED = {
    "adam": ["_fused_adam_"],
    "adamw": ["_fused_adamw_"],
    "sgd": ["_fused_sgd_"],
    "bare_sgd": ["_fused_sgd_"],
    "adagrad": ["_fused_adagrad_"],
    "rmsprop": [],
    "sparse_gradients": ["_fused_adagrad_", "_fused_sgd_"],
    "odd_parameters": ["_fused_adam_"],
}


# Few tests with many checks each: every process of a parallel run pays for these fixtures anew.
@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Outcomes([sys.executable], tmp_path_factory.mktemp("plain"))


def hooked(folder, use, *names, **env):
    """Past the planner, which would drop bf16 on a CPU that only emulates it."""
    variables = hook_variables({"accelerate": {"use": use, "quiet": False}}, {})
    return Outcomes([sys.executable], folder, *names, env={**variables, **env})


def assert_all_same(got, plain, names, tolerance=1e-4):
    for name in names:
        assert_same(got[name]["same"], plain[name]["same"], tolerance, where=name)


def test_fast(plain, tmp_path):
    fast = Outcomes([*CPULAUNCH, "--fast"], tmp_path)
    assert_all_same(
        fast, plain, [*FITTING, *NEED_THE_USUAL_LAYOUT, *OTHERS, *FUSED, "error_of_the_script", "checkpoints"]
    )
    for name in (*FITTING, *NEED_THE_USUAL_LAYOUT, "error_of_the_script"):
        assert (plain[name]["inside"], fast[name]["inside"]) == ([False, FP32], [True, FP32]), name
        assert fast.said(name) == "", name
    assert all(fast["random_models"]["rearranged"]) and not any(plain["random_models"]["rearranged"])
    assert fast.said("one_off_error") == fast.said("unhashable_module") == ""
    assert fast.said("compiled_function_inside").count("--channels-last is off") == 1
    for name, kernels in FUSED.items():
        assert (plain[name]["fused"], fast[name]["fused"]) == ([], kernels), name
    assert fast["error_of_the_script"]["error"] == plain["error_of_the_script"]["error"]
    assert b"cpulaunch" not in fast["checkpoints"]["pickle"]
    assert (plain["denormals"]["left"], fast["denormals"]["left"]) == (1 << 18, 0)


def test_bf16(plain, tmp_path):
    near = (*FITTING, "lazy_layers", "checkpoints", "exports", "one_off_error", "unhashable_module")
    bf16 = hooked(tmp_path, ["channels_last", "bf16"], *near, "view_in_the_script", "needs_fp32")
    assert_all_same(bf16, plain, near, tolerance=0.06)
    assert_all_same(bf16, plain, ["view_in_the_script"], tolerance=0.2)
    for name in FITTING:
        assert bf16[name]["inside"] == [True, "torch.bfloat16"], name
    # Only the misfit goes, and the failed passes leave no trace.
    assert bf16["needs_fp32"]["inside"] == [True, FP32]
    assert_all_same(bf16, plain, ["needs_fp32"])
    assert "goes on without --bf16," in bf16.said("needs_fp32")


def test_compile_and_what_happens_without_a_compiler_or_ipex(plain, tmp_path):
    names = ("compilable", "second_order", "view_in_the_model")
    missing = {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    job = hooked(tmp_path, ["compile", "ipex"], *names, **missing)
    assert_all_same(job, plain, names)
    assert (job["compilable"]["graphs"], job["second_order"]["graphs"]) == (1, 0)
    assert b"cpulaunch" not in job["compilable"]["pickle"]
    assert "goes on without --compile" in job.said("view_in_the_model")
    if not find_spec("intel_extension_for_pytorch"):
        assert "--ipex is off: intel_extension_for_pytorch is not installed; pip install" in job.stderr


@pytest.mark.skipif(not IPEX_PYTHON, reason="set IPEX_PYTHON to a Python with torch 2.8, ipex and safetensors")
def test_ipex(tmp_path_factory):
    names = ("sgd", "adagrad", "sparse_gradients", "scheduler_and_step_hooks", "view_in_the_model")
    plain = Outcomes([IPEX_PYTHON], tmp_path_factory.mktemp("plain"), *names)
    ipex = Outcomes([*CPULAUNCH, "--python", IPEX_PYTHON, "--ipex"], tmp_path_factory.mktemp("ipex"), *names)
    assert_all_same(ipex, plain, names)
    assert not any("cpulaunch:" in ipex.said(name) for name in names)
    assert ipex["scheduler_and_step_hooks"]["step_of_ipex"]
    assert ipex["view_in_the_model"]["inside"] == [True, FP32]


EARLIER_THREADS = """
import ctypes, importlib.util, os
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
runtime = ctypes.CDLL(os.path.join(folder, "lib", "libgomp.so.1"), os.RTLD_GLOBAL)
runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
import torch
def left():
    return int((torch.full((1 << 18,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())
before = left()
torch.optim.SGD([torch.zeros(1)], 0.1).step()
print(before, left())
"""


def test_denormals_go_in_threads_that_were_there_before_torch(tmp_path):
    if not (Path(find_spec("torch").origin).parent / "lib" / "libgomp.so.1").exists():
        pytest.skip("this torch brings no libgomp.so.1")
    (tmp_path / "job.py").write_text(EARLIER_THREADS)
    flags = "--flush-denormals", "--omp", "gnu", "--threads", "2", "--env", "MKL_DYNAMIC=false"
    assert run([*CPULAUNCH, *flags, "job.py"], tmp_path).stdout.split() == [str(1 << 17), "0"]
