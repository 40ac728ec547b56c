"""For the families that run programs."""

import pytest
import torch

from cpulaunch._hook.fast import handles, native
from tests.hook.fast.support import assert_like_torch

script = getattr(torch.jit, "script", lambda code: code)  # the newest torch has no TorchScript


@pytest.fixture
def counted_nodes(monkeypatch):
    """Adds the builtins' calls that ran a program to those that `installed` counts."""
    make = handles.builtin

    def builtin(name, bound=None):
        function = make(name, bound)

        def counting(*arguments):
            result = function(*arguments)
            if result is not None:
                native.calls[name] += 1
            return result

        return counting if name.endswith("_run") else function

    monkeypatch.setattr(handles, "builtin", builtin)


def as_function(model, x):
    """A function of the input and the weights, and its arguments."""
    names, weights = zip(*model.named_parameters())
    return (lambda x, *weights: torch.func.functional_call(model, dict(zip(names, weights)), x)), (x, *weights)


def assert_module_like_torch(family, model, x, **options):
    function, inputs = as_function(model, x)
    assert_like_torch(family, function, *inputs, **options)
