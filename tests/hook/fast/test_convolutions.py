from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, installed, scattered, threads


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def dense(images=3, channels=32, outputs=80, height=19, width=22):
    return (
        last(torch.randn(images, channels, height, width)),
        torch.randn(outputs, channels, 3, 3),
        torch.randn(outputs),
    )


def depthwise(channels=20, kernel=(7, 7), size=(17, 13)):
    return last(torch.randn(3, channels, *size)), torch.randn(channels, 1, *kernel), torch.randn(channels)


def convolve(x, weight, bias=None, **options):
    function = F.conv2d if weight.dim() == 4 else F.conv1d
    return function(x, weight, bias, groups=x.shape[1] // weight.shape[1], **options)


CASES = {"winograd": dense, "depthwise": depthwise}
UNWRAPPING = ["func.grad", "vmap"]  # they call the operator again, on plain tensors


@pytest.mark.parametrize("padding", [0, 1, (2, 3), "same"])
def test_winograd(padding):
    assert_like_torch("winograd", partial(convolve, padding=padding), *dense(), second=padding == 1)


def test_winograd_with_many_channels_and_small_images():
    assert_like_torch("winograd", partial(convolve, padding=1), *dense(13, 144, 32, 7, 7)[:2], second=False)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((7, 7), {"padding": 3}),
        ((5, 5), {"padding": 6, "stride": 2}),
        ((4, 9), {"padding": (0, 2), "stride": (1, 2)}),
        ((5, 5), {"padding": 4, "dilation": (2, 3)}),
    ],
)
def test_depthwise(kernel, options):
    assert_like_torch("depthwise", partial(convolve, **options), *depthwise(kernel=kernel, size=(27, 23)))


def test_depthwise_over_sequences():
    inputs = torch.randn(2, 24, 1100), torch.randn(24, 1, 31)
    assert_like_torch("depthwise", partial(convolve, padding=15), *inputs)


@pytest.mark.parametrize("name", CASES)
def test_layouts(name):
    x, weight, bias = CASES[name]()
    for inputs in (x.contiguous(), weight), (x.contiguous(), last(weight)), (x, scattered(weight), scattered(bias)):
        assert_like_torch(name, convolve, *inputs, second=False)
    for odd in scattered(x), x[:, :, ::2], x[:0], x[:1].expand_as(x):
        assert_like_torch(name, convolve, odd, weight, ours=None, second=False)


@pytest.mark.parametrize("name", CASES)
def test_frozen_arguments_and_a_result_that_is_written_to(name):
    x, weight, bias = CASES[name]()
    assert_like_torch(name, lambda x: convolve(x, weight.to(x.dtype)).mul_(2), x, ours=None, second=False)
    assert_like_torch(name, lambda w, b: convolve(x.to(w.dtype), w, b).mul_(2), weight, bias, second=False)


@pytest.mark.parametrize("name", CASES)
def test_threads_and_other_processors(name):
    for context in [threads(5), *map(support.instructions, support.narrower_instructions()[-1:])]:
        with context:
            assert_like_torch(name, partial(convolve, padding=1), *CASES[name](), second=False)


@pytest.mark.parametrize("name", CASES)
def test_unusual_calls_and_errors_are_torchs(name):
    x, weight, bias = CASES[name]()
    support.assert_unusual_calls_are_torchs(name, lambda x, w: convolve(x, w), x, weight / 100, but=UNWRAPPING)
    support.assert_batched_gradients_agree(name, lambda w, x: convolve(x, w), weight, x)
    support.assert_raises_as_torch(name, lambda: convolve(x, weight, bias[1:]))
    support.assert_raises_as_torch(name, lambda: convolve(x[:, :, :2], weight))
    support.assert_raises_as_torch(name, lambda: convolve(x, weight, stride=0))


def test_the_error_of_winograd_is_that_of_rounding():
    x, weight, _ = dense(4, 128, 64)
    x = x.relu()
    exact = convolve(x.double(), weight.double())
    with installed("winograd"):
        got = convolve(x, weight)
    assert 0 < (got - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.filterwarnings("ignore:TF32")
def test_a_script_that_turns_onednn_off_gets_torchs_own():
    inputs = dense()
    with torch.backends.mkldnn.flags(enabled=False):
        assert_like_torch("winograd", convolve, *inputs, ours=False, second=False)
