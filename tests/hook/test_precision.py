"""A default launch says once why 16-bit products are slow."""

import pytest
import torch

from cpulaunch._hook.core.notices import notices
from cpulaunch._hook.defaults import precision

SCRIPT = """
    import torch
    plain = torch.autograd.backward
    net = torch.nn.Linear(16, 256).bfloat16()
    for _ in range(2):
        net(torch.ones(64, 16, dtype=torch.bfloat16)).sum().backward()
    print(torch.autograd.backward is plain)
"""


def test_a_launch_tells_once_and_leaves_no_patch(launch):
    run = launch("job.py", script=SCRIPT, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert run.out == "True\n"
    assert run.err.count("multiplies in bfloat16") == 1 and "--fast mends" in run.err


def frozen_base(x, w):
    return (x.half() @ w.detach().half()).float() @ w.T


def autocast(x, w):
    with torch.autocast("cpu"):
        return x @ w


@pytest.mark.parametrize(
    "model, expected",
    [
        (frozen_base, "float16"),
        (autocast, "bfloat16"),
        (lambda x, w: torch.conv1d(x[..., None].bfloat16(), w.T[..., None].bfloat16()), "bfloat16"),
        (lambda x, w: x[:2].bfloat16() @ w.bfloat16(), ""),
        (lambda x, w: (x @ w).bfloat16(), ""),
    ],
)
def test_only_large_16_bit_products_count(model, expected, monkeypatch):
    told = []
    monkeypatch.setattr(notices, "tell", told.append)
    monkeypatch.setattr(precision, "slow_dtype", "")
    monkeypatch.setattr(precision, "mended", False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    precision.check_first_backward()
    model(torch.ones(64, 16, requires_grad=True), torch.ones(16, 256, requires_grad=True)).sum().backward()
    assert precision.slow_dtype == expected and len(told) == bool(expected)


@pytest.mark.parametrize(
    "limit, bfloat16, float16",
    [("", True, True), ("avx2", False, False), ("AVX512_CORE", False, False), ("AVX512_CORE_BF16", True, False)],
)
def test_onednns_limit_hides_the_processors_instructions(limit, bfloat16, float16, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    for test in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        assert hasattr(torch.cpu, test)
        monkeypatch.setattr(torch.cpu, test, lambda: True)
    assert [precision.has_instructions(dtype) for dtype in ("bfloat16", "float16")] == [bfloat16, float16]
