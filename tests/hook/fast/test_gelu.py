import inspect
import math
import pickle
import sys
import traceback
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cpulaunch._hook.fast import formulas, gelu
from tests.hook.fast import support
from tests.hook.fast.support import assert_close, assert_like_torch, installed, scattered, threads

each_form = pytest.mark.parametrize("form", ["none", "tanh"])
ROOT = math.sqrt(2)


@pytest.fixture(autouse=True)
def _small_calls_are_ours(monkeypatch):
    monkeypatch.setattr(gelu, "SMALLEST", 1000)


@each_form
def test_the_operator(form):
    function = partial(F.gelu, approximate=form)
    channels_last = torch.randn(3, 11, 33, 35).contiguous(memory_format=torch.channels_last)
    for x in (torch.linspace(-12, 12, 40_001), channels_last, scattered(torch.randn(5, 83, 81)), torch.randn(0, 3)):
        assert_like_torch("gelu", function, x, ours=x.numel() > 0, tolerance=1e-6)
    for context in [threads(3), *map(support.instructions, support.narrower_instructions())]:
        with context:
            assert_like_torch("gelu", function, 3 * torch.randn(40_001), second=False, tolerance=1e-6)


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
    # functorch unwraps its tensors and calls again.
    support.assert_unusual_calls_are_torchs(
        "gelu", lambda x: F.gelu(x, approximate="tanh"), x, but=["func.grad", "vmap"]
    )
    support.assert_batched_gradients_agree("gelu", F.gelu, x)
    support.assert_raises_as_torch("gelu", lambda: F.gelu(x, approximate="sigmoid"))


def by_erf(x):
    """As BERT had it."""
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


def in_steps(x):
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    cdf = 0.5 * (1 + torch.nn.functional.tanh(inner))
    return x * cdf


def by_methods(x):
    return x / 2 * (1 + (torch.sqrt(torch.tensor(2.0 / torch.pi)) * (x + 0.044715 * x.pow(3))).tanh())


def another_constant(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.0447 * x**3)))


def with_a_global(x):
    return x * 0.5 * (1.0 + torch.erf(x / ROOT))


def with_a_side_effect(x):
    print(x)
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


def detached(x):
    return x * 0.5 * (1.0 + torch.erf(torch.tensor(x) / math.sqrt(2.0)))


def in_place(x):
    x *= 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))
    return x


def with_a_second_argument(half, x):
    return x * half * (1.0 + torch.erf(x / math.sqrt(2.0)))


class ByHand(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def build(*modules):
    with installed("gelu"):
        return nn.Sequential(*modules)


def is_one_operator(function):
    return "Gelu" in function(torch.ones(3, requires_grad=True)).grad_fn.name()


@pytest.mark.parametrize("function", [by_erf, in_steps, by_methods, ByHand()])
def test_a_formula_becomes_one_operator(function):
    build(ByHand())
    assert is_one_operator(function)
    assert not is_one_operator(lambda x: function(x.double()))  # so the expected values are the formula's
    assert_like_torch("gelu", function, 3 * torch.randn(40_000), tolerance=1e-6)


@pytest.mark.parametrize(
    "function", [another_constant, with_a_global, with_a_side_effect, detached, in_place, with_a_second_argument]
)
def test_what_only_resembles_one_is_left_alone(function):
    build(ByHand())
    assert "gelu" not in function.__code__.co_names


def test_a_file_that_has_changed_is_not_believed(tmp_path):
    path, scope = tmp_path / "model.py", {"math": math, "torch": torch}
    path.write_text(inspect.getsource(by_erf))
    for source, believed in [(path.read_text(), True), (path.read_text().replace("0.5", "0.6"), False)]:
        exec(compile(source, str(path), "exec"), scope)
        assert (formulas.read(scope["by_erf"]) is not None) == believed


def test_the_function_is_still_the_scripts_own():
    model, x = build(ByHand()), torch.randn(5)
    assert pickle.loads(pickle.dumps(by_erf)) is by_erf
    assert by_erf.__doc__ == "As BERT had it." and str(inspect.signature(by_erf)) == "(x)"
    assert "aten::tanh" in str(torch.jit.script(model).inlined_graph)
    assert "gelu" not in torch.fx.symbolic_trace(model).code
    with installed("gelu"):
        assert_close(torch.compile(lambda x: model[:1](x), backend="aot_eager", fullgraph=True)(x), gelu_of(x))
    with pytest.raises(TypeError) as raised:
        by_erf("text")
    assert traceback.extract_tb(raised.tb)[-1].line.startswith("return x * 0.5")


def gelu_of(x):
    return x.double().apply_(gelu._FORMS["tanh"])


def test_pickled_by_value_it_needs_nothing_of_ours():
    build(ByHand())
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        stored = cloudpickle.dumps(by_erf)
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    assert b"gelu" in stored and b"_hook" not in stored.replace(__file__.encode(), b"")
    assert is_one_operator(pickle.loads(stored))
