from functools import partial

import pytest
import torch
from torch.nn import functional

from cpulaunch._hook.defaults import precision
from cpulaunch._hook.fast import half_precision, operators
from tests.hook.fast.support import assert_like_torch, assert_raises_as_torch, installed, kinds_of_data

DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _on_an_old_processor(monkeypatch):
    monkeypatch.setattr(precision, "has_instructions", lambda dtype: False)
    monkeypatch.setattr(precision, "mended", False)


def check(dtype, function, *inputs, ours=True, second=True):
    def narrowed(*xs):
        return function(*(x.to(dtype) if x.dtype is torch.float32 else x for x in xs))

    before = operators.ran["half_precision"]
    assert_like_torch("half_precision", narrowed, *inputs, ours=False, second=second)
    assert (operators.ran["half_precision"] > before) == ours


def attention(q, k, v, **options):
    return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)


def lstm(x, h, c, *weights):
    return torch.lstm(x, (h, c), weights, False, 1, 0.0, True, False, True)


CALLS = {
    "linear": (functional.linear, [(3, 20, 33), (35, 33), (35,)]),
    "scaled": (partial(torch.addmm, beta=0.5, alpha=2), [(40, 1), (40, 33), (33, 35)]),
    "in place": (lambda c, a, b: c.clone().addmm_(a, b, alpha=2), [(40, 35), (40, 33), (33, 35)]),
    "bmm": (torch.bmm, [(3, 20, 33), (3, 33, 35)]),
    "baddbmm": (torch.baddbmm, [(35,), (3, 20, 33), (3, 33, 35)]),
    "addbmm": (torch.addbmm, [(35,), (3, 20, 33), (3, 33, 35)]),
    "conv1d": (partial(torch.conv1d, stride=2, groups=2), [(2, 4, 20), (6, 2, 3), (6,)]),
    "channels last": (lambda x, w: torch.conv2d(x.permute(0, 3, 1, 2), w), [(2, 6, 7, 4), (5, 4, 3, 3)]),
    "transposed": (torch.conv_transpose2d, [(2, 4, 5, 5), (4, 3, 2, 2)]),
    "causal": (partial(attention, is_causal=True), [(2, 9, 3, 8)] * 3),
    "masked": (lambda *xs: attention(*xs, attn_mask=torch.ones(9, 9, dtype=torch.bool).tril()), [(2, 9, 3, 8)] * 3),
    "lstm": (lstm, [(2, 5, 8), (1, 2, 4), (1, 2, 4), (16, 8), (16, 4)]),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CALLS)
def test_each_operator_is_like_torchs(name, dtype):
    function, shapes = CALLS[name]
    check(dtype, function, *map(torch.randn, shapes), second=name not in ("causal", "masked", "lstm"))


@pytest.mark.parametrize("sizes", [(90, 30, 31), (30, 200, 31), (31, 30, 200)])
def test_a_large_product_is_widened_in_pieces(sizes, monkeypatch):
    monkeypatch.setattr(half_precision, "PIECE", 1500)
    m, k, n = sizes
    for a in kinds_of_data(m, k).values():
        check(torch.bfloat16, partial(torch.addmm, beta=3, alpha=2), torch.randn(n), a, torch.randn(k, n))
    a, b, nans = torch.randn(m, k).half(), torch.randn(k, n).half(), torch.full((n,), torch.nan).half()
    widened, widen = [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda x: widened.append(x.numel()) or widen(x))
    with installed("half_precision"):
        torch.testing.assert_close(torch.addmm(nans, a, b, beta=0), torch.mm(a, b, out=a.new_empty(m, n)))
        widened.clear()
        torch.mm(a, b)
    assert 0 < max(widened) <= 1500


def test_autocast_is_covered_and_autograd_keeps_only_16_bits():
    layer, kept, before = torch.nn.Linear(64, 64), [], operators.ran["half_precision"]
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.dtype) or x, lambda x: x)
    with installed("half_precision"), torch.autocast("cpu"), hooks:
        out = layer(torch.randn(64, 64, requires_grad=True))
        out.sum().backward()
    assert out.dtype is torch.bfloat16 and set(kept) == {torch.bfloat16}
    assert operators.ran["half_precision"] == before + 3 and precision.mended


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.RNN, torch.nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("instructions", [False, True])
def test_an_rnn_under_autocast_is_fused_and_has_torchs_types(kind, dtype, instructions, monkeypatch):
    monkeypatch.setattr(precision, "has_instructions", lambda dtype: instructions)
    layer, x = kind(8, 8, 2), torch.nn.utils.rnn.pack_padded_sequence(torch.randn(5, 4, 8).to(dtype), [5, 4, 3, 3])
    with torch.autocast("cpu"):
        expected = layer(x)
        with installed("half_precision", "rnn") as calls:
            got = layer(x)
    assert calls
    torch.testing.assert_close((got[0].data, got[1]), (expected[0].data, expected[1]), rtol=0, atol=0.03)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout_and_attention_with_it_give_their_fp32_results_rounded(dtype):
    mask = torch.randn(64, 64).to(dtype)

    def results(function, x):
        torch.manual_seed(0)
        with installed("dropout", "attention") as calls:
            out = function(x.requires_grad_())
            return out, *torch.autograd.grad(out, x, x.detach()), sorted(calls)

    for function in (
        lambda x: torch.dropout(x.mT, 0.3, True).mT,
        lambda x: attention(x, x.detach(), x.detach(), attn_mask=mask.to(x.dtype), dropout_p=0.3).transpose(1, 2),
    ):
        x = torch.randn(2, 64, 4, 64).to(dtype)
        *expected, kernels = results(function, x.float())
        *got, same_kernels = results(function, x)
        assert kernels == same_kernels and len(kernels) == 2
        torch.testing.assert_close(got, [each.to(dtype) for each in expected], rtol=0, atol=0)


def test_small_products_and_processors_with_instructions_are_left_to_torch(monkeypatch):
    check(torch.bfloat16, torch.mm, torch.randn(16, 16), torch.randn(16, 16), ours=False)
    monkeypatch.setattr(precision, "has_instructions", lambda dtype: dtype == "bfloat16")
    check(torch.bfloat16, torch.mm, torch.randn(40, 40), torch.randn(40, 40), ours=False)
    check(torch.float16, torch.mm, torch.randn(40, 40), torch.randn(40, 40))


def test_errors_are_torchs():
    x = torch.randn(40, 40).bfloat16()
    for call in (
        lambda: x.float() @ x,
        lambda: x[:, 1:] @ x,
        lambda: torch.addmm(x[:3], x, x),
        lambda: torch.mm(x, x, out=torch.empty(40, 40)),
        lambda: torch.conv1d(x[None], x.float()[..., None]),
    ):
        assert_raises_as_torch("half_precision", call)
