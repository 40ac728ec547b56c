import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cpulaunch._hook.fast import attention, dropout, native
from tests.hook.fast import support, test_dropout
from tests.hook.fast.support import assert_close, assert_like_torch, installed, scattered, threads
from tests.hook.fast.test_dropout import assert_independent

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _small_calls_are_ours(monkeypatch):
    for limit in ("SMALLEST", "FEWEST_QUERIES", "FEWEST_SCORES", "FEWEST_KEYS"):
        monkeypatch.setattr(attention, limit, 1)
    monkeypatch.setattr(dropout, "_SMALLEST", 1)
    monkeypatch.setattr(native, "has_wide_vectors", lambda: True)


def factors_for(*shape, p):
    """Dropout's factors for scores of this shape: the output where all scores are equal and the values are one-hot."""
    *heads, queries, keys = shape
    values = torch.eye(keys).expand(*heads, keys, keys)
    with installed("attention", "dropout"):
        torch.manual_seed(0)
        return (attend(torch.zeros(*heads, queries, 1), values[..., :1], values, dropout_p=p) != 0) / (1 - p)


def check(q, k, v, mask=None, p=0.25, **options):
    """Torch's attention with one-hot values gives the weights, to which our mask is then applied."""
    factors = factors_for(*q.shape[:-1], k.shape[-2], p=p) if p else 1
    learned = [mask] if mask is not None and mask.requires_grad else []

    def like(q, k, v, mask=mask):
        one_hot = torch.eye(k.shape[-2], dtype=q.dtype).expand(*k.shape[:-1], -1)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
            weights = attend(q, k, one_hot, mask, **options)
        return (weights * factors) @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)

    def ours(q, k, v, mask=mask):
        return attend(q, k, v, mask, p, **options)

    assert_like_torch("attention dropout", ours, q, k, v, *learned, like=like, second=bool(p or learned))  # as in torch


def inputs(batch=2, heads=3, queries=70, keys=45, width=20, value_width=None, key_heads=None):
    key_shape = (batch, key_heads or heads, keys)
    shapes = (batch, heads, queries, width), (*key_shape, width), (*key_shape, value_width or width)
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(2, 3, 70, 45, 20), (1, 2, 128, 128, 64), (1, 1, 1, 2, 1), (2, 1, 17, 300, 7, 33), (1, 2, 200, 9, 136, 48)],
)
def test_shapes(sizes, causal):
    check(*inputs(*sizes), is_causal=causal)


def test_strides_scale_and_three_dimensions():
    check(*map(scattered, inputs()), scale=0.7)
    check(*(x.transpose(1, 2) for x in torch.randn(2, 40, 3, 3, 16).unbind(2)))
    check(*(x[0] for x in inputs()), torch.randn(3, 70, 45))
    q, k, v = inputs()
    check(q[:1].expand(2, -1, -1, -1), k, v[:, :, :1].expand(-1, -1, 45, -1))


def test_grouped_heads():
    check(*inputs(heads=6, key_heads=2), enable_gqa=True, is_causal=True)
    check(*inputs(heads=4, key_heads=1))


@pytest.mark.parametrize("shape", [(70, 45), (2, 1, 1, 45), (2, 1, 70, 45), (3, 70, 45), (2, 3, 70, 45), (70, 1)])
def test_masks(shape):
    check(*inputs(), torch.rand(shape) < 0.7)
    check(*inputs(), scattered(torch.randn(shape)))
    if shape[-1] > 1:  # else its gradient is rounding alone
        check(*inputs(), torch.randn(shape, requires_grad=True))


def test_a_learned_mask_without_dropout():
    check(*inputs(), torch.randn(3, 70, 45).masked_fill(torch.arange(45) > 30, -math.inf).requires_grad_(), p=0)


def test_without_dropout():
    check(*inputs(), p=0, is_causal=True)
    check(*inputs(value_width=9), torch.randn(70, 45), p=0)
    check(*inputs(heads=6, key_heads=2), torch.ones(70, 45, dtype=torch.bool).tril(-3), p=0, enable_gqa=True)
    check(*(x.transpose(1, 2) for x in torch.randn(2, 40, 3, 3, 16).unbind(2)), torch.randn(2, 1, 1, 40), p=0)
    check(*torch.randn(3, 40, 2, 3, 16).permute(0, 2, 3, 1, 4), p=0)


def test_sizes_at_which_torch_is_faster_are_torchs(monkeypatch):
    monkeypatch.undo()
    for sizes in [(), (1, 1, 130, 2048, 64)]:
        assert_like_torch("attention dropout", attend, *inputs(*sizes), ours=False, second=False)
    assert_like_torch("attention", lambda *x: attend(*x, None, 1e-9), *inputs(queries=1), ours=False)


def test_padding_and_fully_masked_rows():
    padding = (torch.arange(45) < torch.tensor([20, 0])[:, None])[:, None, None]
    check(*inputs(), padding)
    check(*inputs(), padding.expand(2, 3, 70, 45))
    check(*inputs(), torch.ones(70, 45, dtype=torch.bool).tril(-3))


def test_rows_masked_by_the_lowest_float_attend_evenly():
    mask = torch.zeros(70, 45).masked_fill(torch.ones(70, 45).triu(-3) > 0, torch.finfo(torch.float32).min)
    check(*inputs(), mask)


def test_large_scores_and_nan():
    q, k, v = inputs()
    q[0, 0, 5, 0] = math.nan
    with installed("attention", "dropout"):
        got = attend(q * 100, k, v, dropout_p=1e-9)
    assert_close(got, attend(q.double() * 100, k.double(), v.double(), dropout_p=1e-9), 1e-4)
    assert got.isnan().sum() == 20


def test_threads_change_nothing():
    with threads(3):
        check(*inputs(1, 4, 150, 60, key_heads=2), enable_gqa=True)
        check(*(x[0] for x in inputs(1, 2, 150, 60)), is_causal=True)
        factors = factors_for(2, 2, 150, 60, p=0.5)
    assert torch.equal(factors, factors_for(2, 2, 150, 60, p=0.5))


def test_the_mask_is_the_one_that_dropout_draws():
    for shape in (2, 2, 70, 45), (1, 3, 9, 64):
        assert torch.equal(factors_for(*shape, p=0.5), test_dropout.factors_for(torch.empty(shape), 0.5))


def test_without_our_dropout_the_masks_stay_torchs():
    assert_like_torch("attention", lambda *x: attend(*x, dropout_p=0.5), *inputs(), ours=False)


def test_flat_sparse_and_offset_values():
    for values in support.kinds_of_data(2, 3, 45, 20).values():
        check(*inputs()[:2], values)
        check(*inputs()[:2], values, p=0)


def test_draws_are_independent():
    assert_independent(factors_for(8, 8, 128, 128, p=0.1) == 0, 0.1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_mask(reentrant):
    def block(x):
        return attend(x, x, x, dropout_p=0.5).square()

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = torch.randn(2, 2, 20, 8, requires_grad=True)
        with installed("attention", "dropout"):
            run(x).sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients)  # nothing is fused inside the checkpoint, but the mask is the same


def test_the_script_may_change_the_keys_the_mask_and_the_output():
    def changing(q, k, v):
        mask = torch.zeros(70, 45, dtype=q.dtype)
        k = k * 1
        out = attend(q, k, v, mask, 1e-9)
        k.zero_()
        mask[:, 0] = -math.inf
        return out.mul_(2)

    assert_like_torch("attention dropout", changing, *inputs())


def test_torchs_layers():
    """With so small a p nothing is dropped, so the two can be compared."""
    padding = torch.arange(12) >= torch.tensor([12, 5, 9])[:, None]
    model = torch.nn.Transformer(16, 2, 1, 1, 32, dropout=1e-9, batch_first=True)
    single = torch.nn.MultiheadAttention(16, 4, dropout=1e-9, kdim=7, vdim=7, add_bias_kv=True)

    def transformer(source, target):
        causal = torch.ones(7, 7, dtype=torch.bool).triu(1)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return model.to(source.dtype)(source, target, tgt_mask=causal, **masks)

    def alone(x, memory):
        return single.to(x.dtype)(x, memory, memory, padding, need_weights=False)[0]

    assert_like_torch("attention dropout", transformer, torch.randn(3, 12, 16), torch.randn(3, 7, 16))
    assert_like_torch("attention dropout", alone, torch.randn(5, 3, 16), torch.randn(12, 3, 7))


@pytest.mark.parametrize("sizes", [(0, 2, 5, 5, 4), (2, 2, 0, 5, 4), (2, 2, 5, 0, 4)])
def test_empty_inputs_are_torchs(sizes):
    assert_like_torch(
        "attention dropout", lambda *x: attend(*x, dropout_p=0.5), *inputs(*sizes), ours=False, second=False
    )


def test_unusual_calls_and_errors_are_torchs():
    q, k, v = inputs(1, 2, 9, 9, 4)
    same = ["a dispatch mode", "a subclass", "a negated view", "forward AD"]
    dropping = lambda *x: attend(*x, dropout_p=0.5)  # noqa: E731
    support.assert_unusual_calls_are_torchs("attention", dropping, q, k, v)
    support.assert_unusual_calls_are_torchs("attention dropout", dropping, q, k, v, ours=same, only=same)
    support.assert_batched_gradients_agree("attention dropout", lambda *x: attend(*x, dropout_p=0.5), q, k, v)
    for bad in [
        (q, k[..., :3], v, None, 0.5),
        (q, k, v[:, :, :8], None, 0.5),
        (q, k, v, torch.zeros(9, 8), 0.5),
        (q, k, v, torch.zeros(9, 9).long(), 0.5),
        (q, k, v, torch.zeros(9, 9), 0.5, True),
        (q, k.double(), v, None, 0.5),
        (*inputs(heads=4, key_heads=2), None, 0.5),
    ]:
        support.assert_raises_as_torch("attention dropout", lambda bad=bad: attend(*bad))


def test_large_projections_are_made_apart():
    module = torch.nn.MultiheadAttention(64, 4, batch_first=True)
    names, weights = zip(*module.named_parameters())

    def twice(x, memory, *weights):
        def run(*inputs):
            return torch.func.functional_call(module, dict(zip(names, weights)), inputs)[0]

        return run(run(x, x, x), memory, memory)

    x, memory = torch.randn(2, 64, 8, 64)
    assert_like_torch("attention dropout", twice, x, memory, *(torch.randn(w.shape) / 8 for w in weights), ours=None)
    with installed("attention", "dropout"):
        assert F._in_projection_packed(x, x, x, weights[0])[1].untyped_storage().nbytes() == 4 * x.numel()
        expected = module(x, x, x)[0]
        assert_close(torch.jit.script(F._in_projection_packed)(x, x, x, weights[0])[2], x @ weights[0][128:].T)
        assert_close(torch.compile(lambda x: module(x, x, x), backend="eager", fullgraph=True)(x)[0], expected)
