import random
from functools import partial
from math import prod
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cpulaunch._hook.fast import convolution, timing
from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, derivatives, installed, kinds_of_data, scattered, threads


@pytest.fixture(autouse=True)
def _small_batches_of_one(monkeypatch):
    monkeypatch.setattr(convolution, "SMALLEST_ALONE", 0)


def last(x):
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def layer(shape, outputs, kernel, transposed=False, **options):
    """A function, and its input, weight and bias."""
    dims, groups = len(shape) - 2, options.get("groups", 1)
    kernel = (kernel,) * dims if isinstance(kernel, int) else kernel
    function = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    channels = (shape[1], outputs // groups) if transposed else (outputs, shape[1] // groups)
    return partial(function, **options), torch.randn(shape), torch.randn(*channels, *kernel), torch.randn(outputs)


def methods_in(calls):
    return {name.rpartition("_")[2] for name in calls}


METHODS = {
    "direct": lambda: layer((2, 7, 19, 22), 13, 3, stride=2, padding=1),
    "depthwise": lambda: layer((3, 20, 17, 13), 20, 5, padding=2, groups=20),
    "winograd": lambda: layer((2, 18, 19, 22), 21, 3, padding=1),
}
LAYERS = {
    "a ResNet's stem": ("direct", lambda: layer((2, 3, 40, 40), 16, 7, stride=2, padding=3)),
    "a shortcut on RGB": ("direct", lambda: layer((4, 3, 32, 32), 16, 1, stride=2)),
    "patches": ("direct", lambda: layer((2, 3, 32, 32), 24, 16, stride=16)),
    "squeeze and excitation": ("direct", lambda: layer((12, 320, 1, 1), 20, 1)),
    "many channels of 4 x 4": ("direct", lambda: layer((3, 300, 4, 4), 310, 1)),
    "ResNeXt's groups": ("direct", lambda: layer((2, 32, 7, 7), 32, 3, padding=1, groups=8)),
    "a channel multiplier": ("direct", lambda: layer((2, 4, 9, 30), 8, (9, 1), groups=4)),
    "a U-Net's way up": ("direct", lambda: layer((2, 12, 9, 16), 6, 2, True, stride=2)),
    "DCGAN's first": (None, lambda: layer((8, 40, 1, 1), 9, 4, True)),
    "a filter as wide as the input": ("direct", lambda: layer((2, 1, 12, 300), 10, (3, 300))),
    "a Fourier transform": ("direct", lambda: layer((1, 1, 4000), 18, 400, stride=160)),
    "WaveNet's": ("direct", lambda: layer((1, 8, 700), 8, 2, padding=256, dilation=256)),
    "one channel": ("direct", lambda: layer((1, 1, 9, 10, 11), 1, 3, padding=1)),
    "ConvNeXt's last": ("depthwise", lambda: layer((2, 48, 4, 4), 48, 7, padding=3, groups=48)),
    "MobileNet's": ("depthwise", lambda: layer((1, 9, 70, 70), 9, 3, stride=2, padding=1, groups=9)),
    "a Conformer's": ("depthwise", lambda: layer((2, 10, 900), 10, 31, padding=15, groups=10)),
    "many channels of 7 x 7": ("winograd", lambda: layer((2, 80, 7, 7), 72, 3, padding=1)),
    "a wide image": ("winograd", lambda: layer((1, 16, 10, 230), 16, 3)),
    "a volume": ("winograd", lambda: layer((1, 16, 10, 8, 8), 17, 3, padding=(1, 0, 2))),
    "a sequence, 3 taps": ("winograd", lambda: layer((2, 70, 101), 20, 3, padding=1)),
    "a sequence, 7 taps": ("winograd", lambda: layer((1, 16, 900), 17, 7)),
    "a sequence, dilated": ("winograd", lambda: layer((2, 16, 700), 16, 5, padding=100, dilation=50)),
    "Inception's 7 x 1": ("winograd", lambda: layer((2, 16, 17, 17), 16, (7, 1), padding=(3, 0))),
    "a transposed 3 x 3": ("winograd", lambda: layer((2, 16, 8, 8), 24, 3, True)),
}


def random_layer(seed):
    draw = random.Random(seed)
    dims, method = draw.randint(1, 3), list(METHODS)[seed % 3]

    def each(*choices):
        return tuple(draw.choices(choices, k=dims))

    kernel, stride, dilation = each(1, 2, 3, 3, 4, 5), each(1, 1, 2, 2, 3), each(1, 1, 1, 2)
    groups = draw.choice([1, 1, 2, 3])
    channels, outputs = groups * draw.randint(1, 9), groups * draw.randint(1, 9)
    if method == "depthwise":
        channels = outputs = groups = draw.randint(2, 35)
    if method == "winograd":
        kernel, stride, dilation, groups = (*kernel[:-2], 3, 3), each(1), each(1), 1
        if dims == 1:
            kernel, dilation = each(*range(3, 14)), each(1, 1, 2, 9)
        channels, outputs = draw.randint(16, 35), draw.randint(16, 35)
    sizes = [(k - 1) * d + draw.randint(4, (300, 20, 7)[dims - 1]) for k, d in zip(kernel, dilation)]
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": each(0, 1, 1, 3)}
    if transposed := draw.random() < 0.3:
        options |= {"output_padding": [draw.randrange(step) for step in stride], "padding": each(0, 1)}
    images = max(draw.randint(1, 3), -(-convolution.SMALLEST // (channels * prod(sizes))))
    function, x, weight, bias = layer((images, channels, *sizes), outputs, kernel, transposed, **options)
    x = draw.choice(list(kinds_of_data(*x.shape).values()))
    if dims > 1 and method == "depthwise" and draw.random() < 0.5:
        x = last(x)
    return function, x, weight, draw.choice([bias, None])


@pytest.mark.parametrize("name", LAYERS)
def test_real_and_odd_layers(name):
    method, make = LAYERS[name]
    function, *inputs = make()
    assert_like_torch("convolution", function, *inputs, second=False, ours=bool(method))
    with installed("convolution") as calls:
        derivatives(function, inputs, second=False)
    assert not method or {f"convolve_{method}", f"weight_gradient_{method}"} <= set(calls)


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed):
    assert_like_torch("convolution", *random_layer(seed), second=False)


@pytest.mark.parametrize("method", METHODS)
def test_kinds_of_data_and_second_derivatives(method):
    function, x, *rest = METHODS[method]()
    for kind, data in kinds_of_data(*x.shape).items():
        assert_like_torch("convolution", function, data, *rest, second=kind == "normal")


@pytest.mark.parametrize("count", [3, 56, 192])
def test_any_number_of_threads_gives_the_same_result_each_time(count):
    names = "a ResNet's stem", "many channels of 4 x 4", "many channels of 7 x 7", "a volume"
    names += "a sequence, 3 taps", "a sequence, 7 taps"
    for make in [*METHODS.values(), *(LAYERS[name][1] for name in names)]:
        function, *inputs = make()
        exact = support.self_check.results(function, inputs, torch.float64)
        with installed("convolution") as calls, threads(count):
            first, second = (support.self_check.results(function, inputs) for _ in range(2))
        assert calls
        for name, value in exact.items():
            support.assert_close(first[name], value, name=name)
            assert torch.equal(first[name], second[name])


@pytest.mark.parametrize("method", METHODS)
def test_layouts(method):
    function, x, weight, bias = METHODS[method]()
    sliced = torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]]
    for inputs in (last(x), weight, bias), (last(x), last(weight)), (x, scattered(weight), scattered(bias)):
        assert_like_torch("convolution", function, *inputs, ours=None if method == "direct" else True, second=False)
    assert_like_torch("convolution", lambda x, w: function(x[:, 1:-1], w), F.pad(sliced, (0, 0, 0, 0, 1, 1)), weight)
    for odd in (scattered(x), weight), (x[:0], weight), (x, last(weight)), (x[0], weight):
        assert_like_torch("convolution", function, *odd, ours=None, second=False)


@pytest.mark.parametrize("method", METHODS)
def test_frozen_arguments(method):
    function, x, weight, bias = METHODS[method]()
    assert_like_torch("convolution", lambda x: function(x, weight.to(x.dtype)).mul_(2), x, second=False)
    assert_like_torch("convolution", lambda w, b: function(x.to(w.dtype), w, b), weight, bias, second=False)
    assert_like_torch("convolution", lambda x, b: function(x, weight.to(x.dtype), b), x, bias, second=False)


@pytest.mark.parametrize("method", METHODS)
def test_errors_are_torchs(method):
    function, x, weight, bias = METHODS[method]()
    for call in [
        lambda: function(x, weight, bias[1:]),
        lambda: function(x, weight.double()),
        lambda: function(x[:, 1:], weight),
        lambda: function(x[:, :, :2], weight, padding=0),
        lambda: function(x, weight, stride=0),
        lambda: function(x, weight, padding=-1),
    ]:
        support.assert_raises_as_torch("convolution", call)
    support.assert_batched_gradients_agree("convolution", function, x, weight)


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_reaches_only_the_results_that_depend_on_it(method):
    function, x, weight, bias = METHODS[method]()
    x[0, 1, 8, 8] = torch.nan
    assert_like_torch("convolution", function, x, weight, bias, second=False)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, last])
def test_winograd_keeps_exact_zeros_and_receptive_fields(layout):
    function, x, weight, _ = METHODS["winograd"]()
    x[..., 5:14, 6:] = 0
    x, weight = layout(x).requires_grad_(), weight.requires_grad_()
    expected = function(x, weight) == 0
    with installed("convolution") as calls:
        out = function(x, weight)
        out[1, 0, 2, 2].backward()
    assert methods_in(calls) == {"winograd"}
    assert expected.any() and torch.equal(out == 0, expected)
    assert int(x.grad.count_nonzero()) == 9 * x.shape[1]


@pytest.mark.parametrize(
    "convolve", [lambda x, w: F.conv1d(x, w, padding=4), lambda x, w: F.conv1d(F.pad(x, (4, 0)), w)]
)
def test_a_causal_filter_takes_nothing_from_the_future(convolve):
    x, weight = torch.randn(2, 16, 100), torch.randn(16, 16, 5, requires_grad=True)
    changed = torch.cat([x[..., :50], 1000 * x[..., 50:]], 2)
    with installed("convolution") as calls:
        assert torch.equal(convolve(x, weight)[..., :50], convolve(changed, weight)[..., :50])
    assert calls


def test_a_small_batch_of_one_stays_with_torch(monkeypatch):
    monkeypatch.setattr(convolution, "SMALLEST_ALONE", 1000)
    for shape, ours in [((1, 8, 100), False), ((2, 8, 50), True), ((1, 8, 125), True)]:
        assert_like_torch("convolution", *layer(shape, 4, 3), ours=ours, second=False)


def test_winograd_is_for_learned_filters_only():
    function, x, weight, _ = METHODS["winograd"]()
    masked = weight.clone()
    masked[..., 2, :] = 0
    fixed = [weight, torch.ones_like(weight).requires_grad_(), masked.requires_grad_()]
    with installed("convolution") as calls:
        for each in fixed:
            function(x, each)
    assert calls == {"convolve_direct": len(fixed)}


@pytest.mark.parametrize("derive", [lambda w: w, lambda w: 2 * w, lambda w: w[:]])
def test_a_recomputation_takes_the_same_path(derive):
    function, x, weight, _ = METHODS["winograd"]()
    weight.requires_grad_()
    outputs = []

    def block(x):
        outputs.append(function(x, derive(weight)))
        return outputs[-1].sin()

    with installed("convolution"):
        checkpoint(block, x.requires_grad_(), use_reentrant=True).sum().backward()
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"channels_last"}, {"direct"}),
        ({"fast_winograd"}, {"winograd"}),
        ({"channels_last", "fast_depthwise"}, {"direct", "depthwise"}),
    ],
)
def test_each_method_has_its_flag(flags, expected):
    with installed("convolution", flags=flags) as calls:
        for make in METHODS.values():
            function, *inputs = make()
            derivatives(function, inputs, second=False)
    assert methods_in(calls) == expected


@pytest.mark.parametrize("place", [1, -1])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, last])
@pytest.mark.parametrize("method", METHODS)
def test_whatever_the_timing_prefers_is_right(method, layout, place):
    def choose(family, key, candidates):
        runs = candidates()
        for run in runs.values():
            run()
        return list(runs)[place]

    function, x, *rest = METHODS[method]()
    with mock.patch.object(timing, "choose", choose):
        assert_like_torch("convolution", function, layout(x), *rest, second=False)


@pytest.mark.parametrize("kernel", [(1, 1), (2, 2), (3, 1), (6, 8)])
def test_channels_last_patches_as_matrix_products(kernel):
    function, x, weight, bias = layer((3, 5, 6, 8), 7, kernel, stride=kernel)
    with mock.patch.object(
        timing, "choose", lambda family, key, candidates: ({"patches"} & set(candidates()) or {"torch"}).pop()
    ):
        for inputs in (last(x), weight, bias), (last(x), last(weight)):
            with mock.patch.object(convolution.patches, "gradients", wraps=convolution.patches.gradients) as gradients:
                assert_like_torch("convolution", function, *inputs, ours=None)
            assert gradients.called


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_matrix_products_of_less_precision_are_not_used(precision):
    function, x, weight, _ = layer((3, 5, 6, 8), 7, 1)
    with (
        mock.patch.object(torch, "get_float32_matmul_precision", lambda: precision),
        mock.patch.object(timing, "choose", return_value="torch") as choose,
        installed("convolution"),
    ):
        function(last(x), weight)
    assert ("patches" in choose.call_args.args[2]()) == (precision == "highest")


@pytest.mark.filterwarnings("ignore:TF32")
def test_a_script_that_turns_onednn_off_gets_torchs_own():
    with torch.backends.mkldnn.flags(enabled=False):
        assert_like_torch("convolution", *METHODS["winograd"](), ours=False, second=False)


@pytest.mark.parametrize("groups", [1, 8])
def test_no_transposed_pass_of_ours_works_mostly_on_padding(groups):
    """With a filter as wide as the input it took 400 times as long as torch's."""
    x, weight = torch.randn(4, 8, 20, 60, requires_grad=True), torch.randn(8, 8 // groups, 3, 60, requires_grad=True)
    with installed("convolution") as calls:
        y = torch.conv2d(x, weight, groups=groups)
        y.sum().backward()
        torch.conv_transpose2d(y, weight, groups=groups)
    assert sum(count for name, count in calls.items() if name.startswith("convolve")) == 1
