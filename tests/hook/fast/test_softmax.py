import math

import pytest
import torch
import torch.nn.functional as F

from cpulaunch._hook.fast import softmax
from tests.hook.fast import support
from tests.hook.fast.support import assert_close, assert_like_torch, installed, scattered, threads

ROWS, CLASSES = 45, 3001


@pytest.fixture(autouse=True)
def _small_calls_are_ours(monkeypatch):
    monkeypatch.setattr(softmax, "SMALLEST", 1000)
    monkeypatch.setattr(softmax, "SMALLEST_ALONE", 1000)


def batch():
    targets = torch.randint(CLASSES, (ROWS,))
    targets[::7] = -100
    return 3 * torch.randn(ROWS, CLASSES), targets


def log_softmax(x):
    return x.log_softmax(-1)


def test_log_softmax():
    for x in (batch()[0], scattered(torch.randn(3, 171, 256)), torch.randn(1 << 18), torch.randn(40, 4000) + 1e4):
        assert_like_torch("softmax", log_softmax, x)
    assert_like_torch("softmax", lambda x: x.log_softmax(0), batch()[0], ours=None)
    assert_like_torch("softmax", log_softmax, torch.randn(0, CLASSES), ours=False)


def test_masked_and_broken_rows():
    x, targets = batch()
    x[1, 5:] = x[2] = -math.inf
    x[3, 9], x[4, -1], x[7, 0], targets[1] = math.nan, math.inf, math.nan, 0
    assert_like_torch("softmax", log_softmax, x, second=False)
    assert_like_torch("softmax", lambda x: F.cross_entropy(x, targets, reduction="none"), x, second=False)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0), (True, 0), (False, 0.1), (True, 0.1)])
def test_cross_entropy(reduction, weighted, smoothing):
    weight = torch.rand(CLASSES)

    def loss(x, targets):
        weights = weight.to(x.dtype) if weighted else None
        return F.cross_entropy(x, targets, weights, reduction=reduction, label_smoothing=smoothing)

    assert_like_torch("softmax", loss, *batch())


def test_strides_soft_targets_and_an_ignored_class():
    x, targets = batch()
    assert_like_torch("softmax", F.cross_entropy, scattered(x), scattered(targets))
    assert_like_torch("softmax", F.cross_entropy, x, torch.rand(ROWS, CLASSES).softmax(1))
    assert_like_torch("softmax", lambda x, y: F.cross_entropy(x, y, ignore_index=0), x, targets.clamp(0))
    assert_like_torch("softmax", F.cross_entropy, x, torch.full((ROWS,), -100), second=False)


def test_the_script_may_change_the_logits_and_go_backward_twice():
    def gradient(x, targets):
        x = x.clone().requires_grad_()
        logits = x * 1
        losses = F.cross_entropy(logits, targets), F.cross_entropy(x, targets)
        logits.detach().zero_()
        losses[1].backward(retain_graph=True)
        losses[1].backward(retain_graph=True)
        sum(losses).backward()
        return x.grad

    inputs = batch()
    with installed("softmax"):
        got = gradient(*inputs)
    assert_close(got, gradient(*inputs))


def test_flat_sparse_and_offset_logits_on_threads():
    with threads(3):
        for x in support.kinds_of_data(ROWS, CLASSES).values():
            assert_like_torch("softmax", log_softmax, x, second=False)
            assert_like_torch("softmax", F.cross_entropy, x, batch()[1], second=False)


def test_nothing_that_flows_back_reaches_an_ignored_row():
    x, targets = batch()
    weights = 1 / (targets >= 0)
    assert_like_torch(
        "softmax", lambda x: (F.cross_entropy(x, targets, reduction="none") * weights).nansum(), x, second=False
    )


def test_unusual_calls_and_errors_are_torchs():
    x, targets = batch()
    # Autocast runs this loss in fp32, so it is an ordinary call when it reaches us.
    support.assert_unusual_calls_are_torchs("softmax", lambda x, y: F.cross_entropy(x, y), x, targets, but=True)
    support.assert_unusual_calls_are_torchs("softmax", log_softmax, x, but=True)
    support.assert_batched_gradients_agree("softmax", F.cross_entropy, x, targets)
    support.assert_batched_gradients_agree("softmax", log_softmax, x)
    for bad in (targets + CLASSES, targets + 1, targets[1:], targets.int()):
        support.assert_raises_as_torch("softmax", lambda bad=bad: F.cross_entropy(x, bad))
    with torch.autocast("cpu", torch.bfloat16):
        expected = F.cross_entropy(x.bfloat16(), targets)
        with installed("softmax"):
            assert_close(F.cross_entropy(x.bfloat16(), targets), expected)
