import itertools

import pytest
import torch

from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, installed, threads


def transposed(x):
    return x.mT.contiguous()


@pytest.mark.parametrize("shape", [(301, 259), (5, 17, 800), (2, 3, 700, 33)])
def test_matrices(shape):
    assert_like_torch("transposes", lambda x: transposed(x).square(), torch.randn(shape))


def test_from_channels_last():
    for shape, layout in ((3, 40, 25, 23), torch.channels_last), ((1, 33, 11, 13, 15), torch.channels_last_3d):
        x = torch.randn(shape)
        assert_like_torch("transposes", torch.Tensor.contiguous, x.contiguous(memory_format=layout), second=False)


def test_every_order_of_dimensions_also_with_gaps():
    whole = torch.randn(17, 16, 1, 18, 36)
    for x in whole, whole[..., ::2], whole[1:, :, :, 1:], whole[:1].expand_as(whole), whole[:0]:
        for order in list(itertools.permutations(range(5)))[::3]:
            expected = x.permute(order).contiguous()
            with installed("transposes"):
                got = x.permute(order).contiguous()
            assert torch.equal(got, expected) and got.stride() == expected.stride(), order


def test_threads():
    with threads(3):
        assert_like_torch("transposes", transposed, torch.randn(2, 301, 159), second=False)


def test_unusual_calls_and_errors_are_torchs():
    x = torch.randn(300, 260)
    support.assert_unusual_calls_are_torchs("transposes", transposed, x)
    support.assert_batched_gradients_agree("transposes", transposed, x)
    support.assert_raises_as_torch("transposes", lambda: x.T.contiguous(memory_format=torch.channels_last))
