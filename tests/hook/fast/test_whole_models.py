"""All families at once, on what scripts do with a model beside one forward and one backward pass."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cpulaunch._hook.fast import operators
from cpulaunch._hook.fast.families import families_for
from cpulaunch._hook.fast.self_check import noise_like
from cpulaunch.settings.accelerations import FAST
from tests.hook.fast.support import assert_close, installed


class Calling(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


def convolutions():
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 32, 3, groups=32)
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Conv2d(32, 4, 1))


# By the family that each must reach: the model, and the shape of its input.
MODELS = {
    "sequential": (lambda: nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 8)), (32, 16)),
    "cells": (lambda: nn.GRUCell(8, 16), (5, 8)),
    "convolution": (convolutions, (2, 16, 36, 36)),
    "rnn": (lambda: Calling(nn.GRU(16, 32, 2, batch_first=True), lambda both: both[0]), (8, 12, 16)),
    "attention": (lambda: nn.TransformerEncoderLayer(128, 2, 64, 1e-9, "gelu", batch_first=True), (4, 64, 128)),
    "softmax": (lambda: Calling(nn.Linear(4, 1000), lambda x: F.cross_entropy(x, torch.arange(300))), (300, 4)),
}


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def backward(model, y):
    (y * noise_like([y])[0]).sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def writes_to_the_output(model, x):
    return backward(model, model(x).add_(1))


def writes_to_a_weight_that_is_not_needed_again(model, x):
    y = model(x)
    with torch.no_grad():
        next(model.parameters()).add_(1)
    return backward(model, y)


def writes_to_the_input_of_a_frozen_layer(model, x):
    next(model.parameters()).requires_grad_(False)
    y = model(x)
    x.zero_()
    return backward(model, y)


def detaches_in_place(model, x):
    return model(x).detach_()


def checkpoints_with_a_mode_in_the_forward_pass(model, x):
    with Passing():
        y = checkpoint(model, x, use_reentrant=False)
    return backward(model, y)


def checkpoints_with_a_mode_in_the_backward_pass(model, x):
    y = checkpoint(model, x, use_reentrant=False)
    with Passing():
        return backward(model, y)


def traces(model, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(model.eval(), x, check_trace=False)
    return backward(model, traced(2 * x))


def has_another_default_device(model, x):
    with torch.device("meta"):
        return model(x)


def meets_a_nan(model, x):
    x[(0,) * x.dim()] = math.nan
    return model.eval()(x)


SCRIPTS = [
    writes_to_the_output,
    writes_to_a_weight_that_is_not_needed_again,
    writes_to_the_input_of_a_frozen_layer,
    detaches_in_place,
    checkpoints_with_a_mode_in_the_forward_pass,
    checkpoints_with_a_mode_in_the_backward_pass,
    traces,
    has_another_default_device,
    meets_a_nan,
]


@pytest.mark.parametrize("family", MODELS)
def test_what_runs_under_python_runs_and_gives_the_same(family):
    def outcome(script):
        torch.manual_seed(0)
        make, shape = MODELS[family]
        return script(make(), torch.randn(shape))

    expected = {}
    for script in SCRIPTS:
        try:
            expected[script] = outcome(script)
        except RuntimeError:
            continue
    assert len(expected) >= len(SCRIPTS) - 4
    before = operators.ran[family]
    with installed(*families_for(["fast", *FAST])):
        for script, value in expected.items():
            assert_close(outcome(script), value, 1e-4, script.__name__)
    assert operators.ran[family] > before
