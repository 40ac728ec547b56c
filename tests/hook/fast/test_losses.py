from functools import partial

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

from tests.hook.fast.support import assert_like_torch, assert_raises_as_torch, scattered, threads


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(23, 23), (33001,)])
def test_it_is_torchs(shape, reduction):
    x, target = (4 * torch.randn(shape)).sigmoid().clamp(1e-4, 1 - 1e-4), torch.rand(shape)
    with threads(2):
        assert_like_torch("losses", partial(binary_cross_entropy, reduction=reduction), x, target)


@pytest.mark.parametrize("value", [0, 1, 1e-42, 1e-20, 1e-7, 1 - 1e-7])
@pytest.mark.parametrize("target", [0, 1])
def test_the_ends(value, target):
    def loss(x):
        return binary_cross_entropy(x, torch.full_like(x, target), reduction="none")

    assert_like_torch("losses", loss, torch.full((600,), float(value)), second=False)


def test_what_is_left_to_torch():
    x, target = torch.rand(30, 30), torch.rand(30, 30)
    assert_like_torch("losses", lambda x, y: binary_cross_entropy(x, y, y.detach()), x, target, ours=False)
    assert_like_torch("losses", lambda x, y: binary_cross_entropy(scattered(x), y), x, target, ours=False)
    for wrong in -0.1, 1.1, torch.nan:
        assert_raises_as_torch("losses", partial(binary_cross_entropy, x.index_fill(0, torch.tensor(7), wrong), target))
        assert_raises_as_torch("losses", partial(binary_cross_entropy, x, target.index_fill(0, torch.tensor(7), wrong)))
    assert_raises_as_torch("losses", partial(binary_cross_entropy, x, target.double()))
