import pytest
import torch
import torch.nn.functional as F

from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, installed, scattered, threads


def embed(weight, tokens, **options):
    return F.embedding(tokens, weight, **options).square()


def inputs():
    return torch.randn(50, 37), torch.randint(50, (7, 151))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"padding_idx": -1}, {"scale_grad_by_freq": True}])
def test_options(options):
    ours = "scale_grad_by_freq" not in options
    assert_like_torch("embeddings", lambda *both: embed(*both, **options), *inputs(), ours=ours)


def test_odd_tokens():
    weight, tokens = inputs()
    assert_like_torch("embeddings", embed, scattered(weight), scattered(tokens))
    assert_like_torch("embeddings", embed, weight, tokens[:1].expand(9, -1))
    for odd in tokens.int(), tokens[:0], tokens[0, 0]:
        assert_like_torch("embeddings", embed, weight, odd, ours=False, second=False)


def test_the_sums_are_torchs_to_the_last_bit_on_any_number_of_threads():
    given = inputs()
    expected = support.derivatives(embed, given, second=False)["gradient 0"]
    with installed("embeddings"), threads(3):
        assert torch.equal(support.derivatives(embed, given, second=False)["gradient 0"], expected)


def test_unusual_calls_are_torchs():
    support.assert_unusual_calls_are_torchs("embeddings", embed, *inputs())
    support.assert_batched_gradients_agree("embeddings", embed, *inputs())
