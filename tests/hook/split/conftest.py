import functools

import pytest
import torch

from cpulaunch._hook.core.models import intercept_models
from cpulaunch._hook.core.notices import notices
from cpulaunch._hook.split import forward
from cpulaunch._hook.split.model import handlers

SHARDS = 3  # so that most batches divide unevenly


@functools.cache
def calls():
    """One for the process, whose threads last."""
    return handlers({"shards": [([], 1)] * SHARDS, "forced": True})


class Split:
    """Runs a function plainly and under --split, with one seed."""

    def __init__(self):
        self.count, self.lines = 0, []

    def run(self, function):
        undo = intercept_models("split", *calls())
        try:
            torch.manual_seed(0)
            return function()
        finally:
            undo()

    def agrees(self, function):
        torch.manual_seed(0)
        expected = function(), torch.rand(1)
        torch.testing.assert_close(
            self.run(lambda: (function(), torch.rand(1))), expected, rtol=1e-7, atol=1e-9, equal_nan=True
        )

    def splits(self, function, at_least=2):
        self.agrees(function)
        assert self.count >= at_least, self.lines

    def refuses(self, function, reason):
        self.agrees(function)
        assert any(reason in line for line in self.lines), self.lines


@pytest.fixture
def split(monkeypatch):
    """In float64, where a wrong result cannot pass for rounding."""
    result, original, threads = Split(), forward.Splitter.attempt, torch.get_num_threads()

    def counting(*args):
        value = original(*args)
        result.count += 1
        return value

    monkeypatch.setattr(forward.Splitter, "attempt", counting)
    monkeypatch.setattr(notices, "tell", result.lines.append)
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    yield result
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)
