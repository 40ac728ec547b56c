import math
import warnings

import pytest
import torch
from torch.nn import utils

from cpulaunch._hook.fast import operators
from tests.hook.fast.support import (
    LIBRARIES,
    assert_close,
    assert_raises_as_torch,
    installed,
    scattered,
    threads,
    using,
)


def gradients():
    torch.manual_seed(0)
    images = torch.randn(9, 8, 7, 6).contiguous(memory_format=torch.channels_last)
    return [torch.randn(301, 307), torch.randn(()), torch.randn(0, 3), images, torch.randn(8193)[1:], torch.randn(17)]


def clip(tensors, *arguments, by="norm", **options):
    parameters = [torch.nn.Parameter(torch.empty(x.shape, dtype=x.dtype)) for x in tensors]
    for parameter, x in zip(parameters, tensors):
        parameter.grad = x
    unused = torch.nn.Parameter(torch.ones(2))
    return getattr(utils, f"clip_grad_{by}_")((p for p in (*parameters, unused)), *arguments, **options)


@pytest.mark.parametrize("path", LIBRARIES)
@pytest.mark.parametrize(("by", "limit"), [("norm", 1), ("norm", 1e6), ("norm", math.inf), ("norm", 0), ("value", 0.5)])
def test_it_is_torchs_on_any_number_of_threads(by, limit, path):
    expected, results = [x.double() for x in gradients()], []
    norm = clip(expected, limit, by=by)
    for count in 1, 3:
        got, before = gradients(), operators.ran["clipping"]
        with using(path), installed("clipping"), threads(count):
            results.append([clip(got, limit, by=by), *got])
        assert operators.ran["clipping"] == before + 1 and all(x._version for x in got)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    for x, exact in zip(results[0], [norm, *expected]):
        assert x is exact is None or (x.dtype, x.shape) == (torch.float32, exact.shape)
        if x is not None:
            assert_close(x, exact, 3e-7)


UNUSUAL = {
    "NaN": lambda x: [x[0].index_fill(0, torch.tensor(3), math.nan), *x[1:]],
    "infinity": lambda x: [x[0].index_fill(0, torch.tensor(3), math.inf), *x[1:]],
    "zeros": lambda x: [torch.zeros(5)],
    "gaps": lambda x: [scattered(x[0]), *x[1:]],
    "float64": lambda x: [x[0].double(), *x[1:]],
    "one gradient twice": lambda x: [x[0], *x],
    "no gradient": lambda x: [],
}


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize(("by", "options"), [("norm", {}), ("norm", {"norm_type": 3}), ("value", {})])
def test_unusual_gradients(name, by, options):
    def run():
        tensors = UNUSUAL[name](gradients())
        return clip(tensors, 2, by=by, **options), tensors

    if (name, by) == ("no gradient", "value"):
        return assert_raises_as_torch("clipping", lambda: (run(), 1 / 0))
    expected = run()
    with installed("clipping"), threads(2):
        return torch.testing.assert_close(run(), expected, equal_nan=True, rtol=1e-5, atol=1e-7)


def test_errors_and_warnings_are_torchs():
    def exhausted():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            utils.clip_grad_norm_((p for p in ()), 1)
        raise ValueError("this release does not warn")

    assert_raises_as_torch("clipping", lambda: clip([torch.tensor([math.nan])], 1, error_if_nonfinite=True))
    assert_raises_as_torch("clipping", lambda: clip(gradients(), None))
    assert_raises_as_torch("clipping", lambda: clip(gradients(), 1, size=2))
    assert_raises_as_torch("clipping", exhausted)
