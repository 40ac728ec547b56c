"""Times a model's first calls, some whole and some split, and keeps the faster way."""

from __future__ import annotations

import time
from typing import Any

from torch.autograd.graph import get_gradient_edge

ROUNDS = 5  # of each way. A fixed number, so that two runs with one winner compute the same.
_MARGIN = 0.97  # the optimizer too is a little slower on gradients from other cores, which is not timed
_MAX_CALLS = 8  # in a round whose backward pass never comes


class Race:
    """A round is the calls up to a backward pass, with the model's part of that pass."""

    def __init__(self, forced: bool) -> None:
        self.verdict: bool | None = True if forced else None  # whether to split
        self.ratio = 0.0  # of the split calls' time to the whole ones'
        self._costs: list[float] = []
        self._calls: list[tuple[float, int]] = []
        self._backward: list[float] = []
        self._hooks: list[tuple[Any, Any]] = []

    def splits(self) -> bool:
        """Whether the next call should be split."""
        if self._calls and (self._backward or not self._hooks or len(self._calls) == _MAX_CALLS):
            self._end_round()
        return len(self._costs) >= ROUNDS if self.verdict is None else self.verdict

    def add(self, seconds: float, size: int, tensors: list[Any]) -> None:
        """`tensors` are the call's results, arguments and weights, which bound its backward pass."""
        self._calls.append((seconds, size))
        for node in {get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad}:
            self._hooks.append((node, node.register_prehook(lambda _: self._backward.append(time.perf_counter()))))

    def _end_round(self) -> None:
        seconds, size = map(sum, zip(*self._calls))
        self._costs.append((seconds + max(self._backward, default=0) - min(self._backward, default=0)) / size)
        for _, hook in self._hooks:
            hook.remove()
        self._calls, self._backward, self._hooks = [], [], []
        if len(self._costs) == 2 * ROUNDS:
            # The fastest of each, since warming up and other jobs only ever add time.
            self.ratio = min(self._costs[ROUNDS:]) / min(self._costs[:ROUNDS])
            self.verdict = self.ratio < _MARGIN
