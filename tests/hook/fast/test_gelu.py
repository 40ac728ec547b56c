import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cpulaunch._hook.fast import gelu
from tests.hook.fast import support
from tests.hook.fast.support import assert_close, assert_like_torch, installed, kinds_of_data, scattered, threads

each_form = pytest.mark.parametrize("form", ["none", "tanh"])


@pytest.fixture(autouse=True)
def _small_calls_are_ours(monkeypatch):
    monkeypatch.setattr(gelu, "SMALLEST", 1000)


@each_form
def test_the_operator(form):
    function = partial(F.gelu, approximate=form)
    channels_last = torch.randn(3, 11, 33, 35).contiguous(memory_format=torch.channels_last)
    for x in (torch.linspace(-12, 12, 40_001), channels_last, scattered(torch.randn(5, 83, 81)), torch.randn(0, 3)):
        assert_like_torch("gelu", function, x, ours=x.numel() > 0)
    with threads(3):
        for x in kinds_of_data(40_001).values():
            assert_like_torch("gelu", function, x, second=False)


@each_form
def test_extreme_values(form):
    x = torch.tensor([0, 1e-30, -1e-30, 30, -30, 1e10, -1e10, math.nan]).repeat(5000)
    expected = support.derivatives(partial(F.gelu, approximate=form), [x], torch.float64, second=False)
    with installed("gelu"):
        got = support.derivatives(partial(F.gelu, approximate=form), [x], second=False)
    for name in expected:
        torch.testing.assert_close(got[name], expected[name].float(), rtol=1e-6, atol=1e-37, equal_nan=True)


def test_unusual_calls_and_errors_are_torchs():
    x = torch.randn(200, 200)
    support.assert_unusual_calls_are_torchs("gelu", lambda x: F.gelu(x, approximate="tanh"), x, but=True)
    support.assert_batched_gradients_agree("gelu", F.gelu, x)
    support.assert_raises_as_torch("gelu", lambda: F.gelu(x, approximate="sigmoid"))


def test_the_formulas_of_transformers_are_one_operator_and_still_compile():
    from transformers import activations

    x = 3 * torch.randn(2000)
    for name in gelu._WRITTEN_OUT:
        module = getattr(activations, name)()
        assert_like_torch("gelu", module, x)
        with installed("gelu"):
            assert "Gelu" in module(x.clone().requires_grad_()).grad_fn.name()
            for compiled in torch.jit.script(module), torch.fx.symbolic_trace(module):
                assert_close(compiled(x), module(x))
