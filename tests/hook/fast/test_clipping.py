import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from tests.hook.fast import support
from tests.hook.fast.support import assert_close, installed, scattered, threads


def gradients():
    images = torch.randn(9, 8, 7, 6).contiguous(memory_format=torch.channels_last)
    return [torch.randn(501, 307), torch.randn(()), torch.randn(0, 3), images, torch.randn(8193)[1:], torch.randn(17)]


def clip(tensors, *arguments, **options):
    parameters = [torch.nn.Parameter(torch.empty_like(x)) for x in tensors]
    for parameter, x in zip(parameters, tensors):
        parameter.grad = x
    return clip_grad_norm_(parameters, *arguments, **options)


@pytest.mark.parametrize("limit", [1, 1e6])
def test_it_is_torchs(limit):
    got = gradients()
    expected, versions = [x.double() for x in got], [x._version for x in got]
    norm = clip(expected, limit)
    with installed("clipping") as loaded:
        assert_close(clip(got, limit), norm, 2e-7)
    assert loaded and all(x._version > version for x, version in zip(got, versions))
    for x, y in zip(got, expected):
        assert_close(x, y, 1e-6)


def test_each_norm_is_the_same_on_any_number_of_threads():
    tensors = gradients()
    with installed("clipping"):
        first = torch.stack(torch._foreach_norm(tensors))
        with threads(3):
            assert torch.equal(torch.stack(torch._foreach_norm(tensors)), first)
    torch.testing.assert_close(first, torch.stack([x.double().norm() for x in tensors]).float(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_norm_that_is_not_finite_is_noticed(value):
    tensors = gradients()
    tensors[0][-1, -1] = value
    support.assert_raises_as_torch("clipping", lambda: clip(tensors, 1, error_if_nonfinite=True))


def test_other_norms_and_tensors_are_torchs():
    large = torch.randn(400, 400)
    for tensors, order in [
        ([large], 1),
        ([large], math.inf),
        ([large, scattered(large)], 2),
        ([large, large.bfloat16()], 2),
        ([large.clone().requires_grad_()], 2),
        ([large[0]], 2),
    ]:
        expected = torch._foreach_norm(tensors, order)
        with installed("clipping") as loaded:
            got = torch._foreach_norm(tensors, order)
        assert not loaded and all(
            torch.equal(x, y) and x.requires_grad == y.requires_grad for x, y in zip(got, expected)
        )
    support.assert_unusual_calls_are_torchs(
        "clipping", lambda x: torch._foreach_norm([x.detach()])[0] * x, large, but=["func.grad", "vmap"]
    )
    support.assert_raises_as_torch("clipping", lambda: torch._foreach_mul_([large.requires_grad_()], torch.ones(())))
