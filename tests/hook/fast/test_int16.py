import random

import pytest
import torch
from torch.nn import functional

from cpulaunch._hook.fast import int16, native, operators, timing
from tests.hook.fast.support import (
    LIBRARIES,
    assert_like_torch,
    assert_raises_as_torch,
    installed,
    kinds_of_data,
    scattered,
    threads,
    using,
)


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(int16, "FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(int16, "LEAST_REUSE", 0)
    monkeypatch.setattr(native, "has_wide_vectors", lambda: True)


def products(a, b, taken=True):
    """From each vector width."""
    found = []
    for path in LIBRARIES:
        with using(path), installed("int16") as calls:
            before = operators.ran["int16"]
            found.append(a @ b)
        assert calls and operators.ran["int16"] - before == taken
    return found


def assert_each_result_is_near(a, b, tolerance=3.5e-4):
    """In terms of its own row's and column's norms. The default is the most that rounding can do."""
    a64, b64 = a.double(), b.double()
    bound = tolerance * a64.norm(dim=-1, keepdim=True) * b64.norm(dim=-2, keepdim=True) + 1e-44
    for got in products(a, b):
        assert ((got - a64 @ b64).abs() <= bound).all()


def test_layers_are_like_torchs():
    for x in kinds_of_data(2, 21, 270).values():
        assert_like_torch("int16", functional.linear, x, torch.randn(35, 270), torch.randn(35))
    for added in ((3, 1, 33), (20, 33), (1, 20, 33)):
        assert_like_torch("int16", torch.baddbmm, torch.randn(added), torch.randn(3, 20, 17), torch.randn(3, 17, 33))
    for shapes in ([(33, 20), (20, 1), (1, 33)], [(33, 1), (20, 9), (9, 33)]):
        assert_like_torch("int16", lambda c, a, b: c.T.addmm(a, b), *map(torch.randn, shapes))


def test_only_pointwise_convolutions_are_taken():
    x, weight, bias = torch.randn(3, 20, 12, 13), torch.randn(17, 20, 1, 1), torch.randn(17)
    assert_like_torch("int16", torch.conv2d, x, weight, bias)
    assert_like_torch("int16", lambda x, w: torch.conv1d(x, w).relu_(), x.flatten(2), weight[..., 0], tolerance=1e-2)
    for function in (
        lambda x, w: torch.conv2d(x, w, stride=2),
        lambda x, w: torch.conv2d(x, w, padding=1),
        lambda x, w: torch.conv2d(x, w[:16, :10], groups=2),
        lambda x, w: torch.conv2d(x, w.to(memory_format=torch.channels_last)),
        lambda x, w: torch.conv_transpose2d(x[:, :17].contiguous(), w[:, :17]),
    ):
        assert_like_torch("int16", function, x, weight, ours=False, second=False)


def test_any_shape_and_layout_on_any_threads():
    generator = random.Random(0)
    layouts = [lambda x: x, lambda x: x.mT.contiguous().mT, scattered, lambda x: x[..., :1, :].expand_as(x)]
    shapes = [[generator.randint(2, most) for most in (7, 70, 600, 70)] for _ in range(20)]
    for batch, m, k, n in [*shapes, (1, 2100, 530, 9), (1, 3, 300, 2070)]:  # the last are made in chunks
        a, b = (generator.choice(layouts)(torch.randn(shape)) for shape in ((batch, m, k), (batch, k, n)))
        assert_each_result_is_near(a, b, 1e-4)
        alone = products(a, b)
        with threads(generator.choice([2, 3, 7])):
            assert all(map(torch.equal, products(a, b), alone))


@pytest.mark.parametrize("filled", [1, 2, 3, 17, 255, 256, 700])
def test_no_sum_overflows(filled):
    """Each row meets itself and its negative, which is where a sum is largest."""
    sizes = torch.logspace(-3, 3, 40)[:, None]
    for signs in (torch.ones(40, 700), torch.randn(40, 700).sign(), torch.randn(40, 700)):
        a = sizes * signs * (torch.arange(700) < filled)
        assert_each_result_is_near(a, torch.cat([a, -a]).T)


def test_zeros_are_exact_and_each_row_has_its_own_range():
    a = torch.randn(40, 300) * torch.logspace(-28, 10, 40)[:, None]
    b = torch.randn(300, 40) * torch.logspace(-28, 10, 40)
    a[5], b[:, 7], a[:, 9] = 0, 0, 0
    assert_each_result_is_near(a, b, 1e-3)
    assert not any(got[5].any() or got[:, 7].any() for got in products(a, b))
    assert not any(got.any() for got in products(a * 0, b))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38, 1e19, 1e-37, 1e-45])
def test_the_ends_of_the_range_are_left_to_fp32(value):
    a, b = torch.randn(20, 300), torch.randn(300, 20)
    a[19] = 0
    a[19, 299] = value
    for left, right in ((a, b), (b.T, a.T), (a.T.contiguous().T, b)):
        for got in products(left, right, taken=False):
            torch.testing.assert_close(got, left @ right, rtol=0, atol=0, equal_nan=True)


def test_outlier_channels_cost_little():
    a, b = torch.randn(64, 512), torch.randn(512, 64)
    a[:, ::100] *= 1000
    b[::100] /= 1000
    for got in products(a, b):
        assert (got - a @ b).norm() < 5e-4 * got.norm()
    a[:, 1] *= 1e9
    b[1] /= 1e9
    b[2] *= 1e9
    a[:, 2] /= 1e9
    assert all(torch.equal(got, a @ b) for got in products(a, b, taken=False))


def test_an_output_is_filled_only_if_it_is_no_input():
    a, out = torch.randn(40, 40), torch.empty(40, 40)
    expected = torch.addmm(a, a, a)
    with installed("int16") as calls:
        assert torch.addmm(a, a, a, out=out) is out and calls.total() == 1
        added = a.clone()
        assert torch.equal(torch.addmm(added, a, a, out=added), expected) and calls.total() == 1
    assert 0 < (out - expected).norm() < 3e-4 * expected.norm()


def test_it_gives_way_where_timing_says_so(monkeypatch):
    monkeypatch.setattr(
        timing, "choose", lambda family, key, runs: [name for name, run in runs().items() if run().any()][1]
    )
    a = torch.randn(40, 40)
    assert all(torch.equal(got, a @ a) for got in products(a, a, taken=False))


def test_errors_are_torchs():
    x = torch.randn(40, 40)
    for call in (lambda: x.double() @ x, lambda: x[:, 1:] @ x, lambda: torch.addmm(x[:3], x, x), lambda: x.bmm(x)):
        assert_raises_as_torch("int16", call)
