"""What lies between convolutions: norms, pooling, interpolation, padding and activations."""

import math
import random
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cpulaunch._hook.fast import activations, grids, operators, self_check
from tests.hook.fast.support import (
    LIBRARIES,
    assert_batched_gradients_agree,
    assert_like_torch,
    assert_raises_as_torch,
    installed,
    kinds_of_data,
    threads,
    using,
)

FAMILIES = "normalization", "pooling", "resampling", "activations"


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(grids, "SMALLEST", 1)
    monkeypatch.setattr(activations, "SMALLEST", 4)


def results(function, inputs, dtype=None):
    try:
        return self_check.results(function, self_check.leaves(inputs, dtype))
    except (RuntimeError, ValueError, IndexError) as error:
        return str(error)


def assert_cases_like_torch(family, cases, taken):
    """Values, strides and errors, for many cases at once. C computes at least the share `taken` of them."""
    cases = cases + [(partial(with_gaps, function), *inputs) for function, *inputs in cases[::7]]
    expected = [(results(function, inputs), results(function, inputs, torch.float64)) for function, *inputs in cases]
    for path in LIBRARIES:
        with using(path), installed(family) as calls:
            ours = 0
            for (function, *inputs), (torchs, exact) in zip(cases, expected):
                calls.clear()
                got = results(function, inputs)
                ours += bool(calls)
                try:
                    if isinstance(torchs, str) or isinstance(got, str):
                        assert got == torchs
                    else:
                        self_check.compare(got, torchs, exact, self_check.TOLERANCE)
                except Exception as error:
                    raise AssertionError(f"{function} on {inputs[0].shape}, {inputs[0].stride()}") from error
            assert ours >= taken * len(cases)


def random_input(draw, rank, batched=False, special=()):
    leading = [draw.randint(1, 3) for _ in range(2 if batched else draw.choice([1, 2, 2]))]
    shape = *leading, *(draw.randint(1, 9) for _ in range(rank - 1)), draw.choice([1, 2, 5, 8, 16, 17, 33, 70])
    x = draw.choice(list(kinds_of_data(*shape).values()))
    for value in special if draw.random() < 0.3 else ():
        x[torch.rand(shape) < draw.choice([0.02, 0.7])] = value
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.1 else x


def with_gaps(function, x, *rest):
    return function(torch.cat([x, x], -1)[..., : x.size(-1)], *rest)


def random_window(draw, rank):
    if draw.random() < 0.25:
        return {"kernel_size": 2, "ceil_mode": draw.random() < 0.5}
    size = [draw.randint(1, 4) for _ in range(rank - 1)] + [draw.choice([1, 2, 3, 5, 17])]
    stride = [draw.randint(1, 3) for _ in range(rank - 1)] + [draw.choice([1, 2, 3, 7, 40])]
    padding = [draw.randint(0, each // 2 + (draw.random() < 0.03)) for each in size]
    return {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": draw.random() < 0.5}


def test_max_pooling_has_torchs_places_among_ties_nans_and_infinities():
    draw, cases = random.Random(0), []
    for rank in [1, 2, 3] * 60:
        dilation = {"dilation": draw.randint(2, 3), "padding": 0} if draw.random() < 0.2 else {}
        pool = partial(getattr(F, f"max_pool{rank}d"), **random_window(draw, rank) | dilation, return_indices=True)
        cases.append((pool, random_input(draw, rank, special=(math.nan, -math.inf))))
    assert_cases_like_torch("pooling", cases, 0.5)


def test_average_pooling():
    draw, cases = random.Random(1), []
    for rank in [1, 2, 3] * 35:
        options = random_window(draw, rank) | {"count_include_pad": draw.random() < 0.5}
        options |= {"divisor_override": draw.randint(-1, 5)} if rank > 1 and draw.random() < 0.2 else {}
        adaptive = partial(
            getattr(F, f"adaptive_avg_pool{rank}d"), output_size=[draw.randint(1, 12) for _ in range(rank)]
        )
        for pool in partial(getattr(F, f"avg_pool{rank}d"), **options), adaptive:
            cases.append((pool, random_input(draw, rank, special=(math.inf,))))
    assert_cases_like_torch("pooling", cases, 0.6)


def test_the_average_of_a_mask_is_exact():
    with installed("pooling") as calls:
        assert F.avg_pool2d(torch.ones(2, 3, 30, 30), 7, 1, 3, count_include_pad=False).eq(1).all()
    assert calls


def test_global_pooling_divides_its_gradient_once():
    x = torch.randn(2, 3, 4, 5)
    for dims in (-1,), (2, 3), (0, 2, 3), (0, 1, 2, 3), (1,):
        for each in x, x.permute(1, 0, 2, 3):
            assert_cases_like_torch("pooling", [(lambda x, dims=dims: (2 * x).mean(dims).transpose(0, -1), each)], 0)
    with installed("pooling"):
        before = operators.ran["pooling"]
        (gradient,) = torch.autograd.grad(F.adaptive_avg_pool2d(x.requires_grad_(), 1), x, torch.ones(2, 3, 1, 1))
        assert operators.ran["pooling"] == before + 1 or gradient.stride(-1) == 0  # as newer releases leave it
    assert gradient.eq(1 / 20).all()


def test_interpolation():
    draw, cases = random.Random(2), []
    for rank in [1, 2, 3] * 60:
        mode = draw.choice(
            ["nearest", "nearest-exact", *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]]
        )
        options = {} if "nearest" in mode else {"align_corners": draw.random() < 0.5}
        if draw.random() < 0.5:
            options["size"] = [draw.randint(1, 12) for _ in range(rank - 1)] + [draw.choice([1, 3, 16, 41, 140])]
        else:
            options["scale_factor"] = draw.choice([2, 2, 3, 0.5, 1.5, 2.05])
        x = random_input(draw, rank, True, special=(math.nan,) * ("nearest" in mode))
        cases.append((partial(F.interpolate, mode=mode, **options), x))
    assert_cases_like_torch("resampling", cases, 0.6)


def test_padding():
    draw, cases = random.Random(3), []
    for rank in [1, 2, 3] * 30:
        sides = [draw.choice([-1, 20] + [0, 1, 1, 2, 3] * 5) for _ in range(2 * rank)]
        cases.append((partial(F.pad, pad=sides, mode=draw.choice(["reflect", "replicate"])), random_input(draw, rank)))
    assert_cases_like_torch("resampling", cases, 0.4)


def normalized(x, weight=None, bias=None, norm=F.batch_norm, **options):
    mean, variance = x.new_full(x.shape[1:2], 0.1), x.new_ones(x.shape[1])
    return norm(x, mean, variance, weight, bias, True, **options), mean, variance


def test_batch_and_instance_norm():
    draw, cases = random.Random(4), []
    for rank in [1, 2, 3] * 40:
        x = random_input(draw, rank, True, special=(math.nan,))
        options = {"norm": draw.choice([F.batch_norm, F.instance_norm]), "momentum": draw.random()}
        cases.append((partial(normalized, **options), x, *torch.randn(draw.randint(0, 2), x.shape[1])))
    assert_cases_like_torch("normalization", cases, 0.7)


@pytest.mark.parametrize("kind", ["flat", "sparse", "offset"])
def test_long_sums_keep_their_digits(kind):
    x = kinds_of_data(2, 2, 150, 150)[kind]
    x[0, :, 0, 0] = 0  # as in a padded corner
    assert_like_torch("normalization", normalized, x, torch.randn(2), torch.randn(2), second=kind == "sparse")


def test_a_flat_channel_is_exactly_its_bias():
    with installed("normalization") as calls:
        assert F.batch_norm(torch.full((4, 1, 99), 288.1), None, None, None, torch.ones(1), True).eq(1).all()
    assert calls


SMOOTH = [F.silu, F.mish, F.selu, torch.tanh, partial(F.elu, alpha=0.3), partial(F.celu, alpha=2.0)]


@pytest.mark.parametrize("function", SMOOTH)
def test_activations(function):
    x = 4 * torch.randn(2, 3, 23, 19)
    assert_like_torch("activations", function, x)
    in_place = torch.tanh_ if function is torch.tanh else partial(function, inplace=True)
    edges = torch.tensor([0, 1e-30, -1e-30, 25, -25, 100, -100, 1e30, -1e30, math.nan])
    cases = [x, x.permute(0, 2, 3, 1), edges[:5], edges, torch.tensor([math.inf, -math.inf] * 2)]
    cases = [(each, x) for x in cases for each in (function, lambda x: in_place(x.clone()))]
    assert_cases_like_torch("activations", cases, 0.7)
    small = torch.logspace(-30, 1.9, 2000) * torch.tensor([[1], [-1]])
    expected = function(small.double()).float()
    with installed("activations"):
        torch.testing.assert_close(function(small), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("in_place", [False, True])
def test_relu6_keeps_only_bits(in_place):
    def relu6(x):
        return F.relu6(x * 2, in_place).mul_(x)

    def second_order(x):
        return F.relu6(x * 2, in_place) * x

    x = torch.randint(-2, 8, (3, 5, 77)) / 2  # some lie on the bounds
    assert_like_torch("activations", second_order, x)
    assert_batched_gradients_agree("activations", second_order, x)
    x = torch.randn(4, 16)
    x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    cases = [(relu6, x), (lambda x: F.relu6((x * 2)[1:], in_place), x), (partial(F.relu6, inplace=in_place), x)]
    assert_cases_like_torch("activations", [*cases, (lambda x: F.relu6(x.exp(), in_place), x[1:])], 0.5)


def test_a_checkpoint_recomputes_relu6_outside_the_mode_that_it_ran_in():
    x = torch.randn(99, requires_grad=True)
    with installed("activations"):
        with FlopCounterMode(display=False):
            out = checkpoint(F.relu6, x, use_reentrant=False)
        out.sum().backward()
    assert x.grad.equal((x > 0).float())


@pytest.mark.parametrize(("shape", "slopes"), [((2, 3, 1100), 3), ((2, 3, 5, 7), 1), ((40, 30), 1)])
def test_prelu(shape, slopes):
    assert_like_torch("activations", F.prelu, torch.randn(shape).round(decimals=1), torch.randn(slopes))


@pytest.mark.parametrize("count", [3, 56, 192])
def test_any_number_of_threads(count):
    x, weight = torch.randn(2, 3, 77, 75), torch.randn(3)

    def layers(x, weight):
        pooled = F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2)
        return (
            *pooled,
            *normalized(x, weight),
            F.silu(x),
            F.relu6(x),
            F.prelu(x, weight),
            F.interpolate(x, (99, 90), mode="bilinear"),
        )

    torchs, exact = (results(layers, (x, weight), dtype) for dtype in (None, torch.float64))
    with threads(count), installed(*FAMILIES) as calls:
        self_check.compare(results(layers, (x, weight)), torchs, exact, self_check.TOLERANCE)
    assert len(calls) == 9


def test_second_derivatives_and_strided_gradients():
    def layers(x):
        x = F.interpolate(F.instance_norm(x), scale_factor=2, mode="bilinear")
        return F.avg_pool2d(F.max_pool2d(F.silu(x), 2), 2)

    x = torch.randn(2, 3, 10, 12)
    assert_like_torch(FAMILIES, layers, x)


def test_errors_are_torchs():
    x, aten = torch.randn(2, 3, 8, 8), torch.ops.aten
    for weight in torch.ones(3).double(), torch.ones(4):
        assert_raises_as_torch("normalization", partial(F.batch_norm, x, None, None, weight, training=True))
    assert_raises_as_torch("activations", partial(F.silu, x[:1].expand(5, 3, 8, 8), inplace=True))
    assert_raises_as_torch("resampling", partial(aten.upsample_nearest2d_backward, x, [8, 9], [2, 3, 4, 4]))
    assert_raises_as_torch("pooling", partial(aten.avg_pool2d_backward, x, x, [2], [2], [0], False, True, None))
