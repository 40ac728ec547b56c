"""Counts the samples that a script trains on, and notes its first losses."""

from __future__ import annotations

import functools
from typing import Any

from ..imports import after_import
from ..safety import guarded

LOSSES_KEPT = 24


def leading_size(value: Any, depth: int = 0) -> int | None:
    """The first dimension of the first tensor in a batch of any shape."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return int(shape[0]) if shape else None
    if depth < 4 and hasattr(value, "keys") and callable(getattr(value, "values", None)):
        value = list(value.values())
    if depth < 4 and isinstance(value, (list, tuple)):
        for item in value[:16]:
            size = leading_size(item, depth + 1)
            if size:
                return size
    return None


def batch_size(iterator: Any, batch: Any) -> int:
    asked = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    found = leading_size(batch)
    if isinstance(asked, int):  # A collate function may put time or graph nodes first.
        return min(asked, found or asked)
    return found or 1


class Backwards:
    """For scripts without a DataLoader: each backward pass stands for one input of the model."""

    def __init__(self) -> None:
        self.passes = 0
        self.input_size: int | None = None
        self.losses: list[float] = []
        self._latest_loss: float | None = None
        self._forward_hook: Any = None
        self._model: int | None = None
        after_import("torch", self._connect)

    def _connect(self, torch: Any) -> None:
        real = torch.autograd.backward
        note_loss = guarded(self._note_loss)

        @functools.wraps(real)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            self.passes += 1
            if len(self.losses) < LOSSES_KEPT:
                note_loss(tensors)
            return real(tensors, *args, **kwargs)

        def before_forward(module: Any, inputs: Any) -> None:
            # The model's last input before the first backward pass counts: earlier ones may be dry runs.
            if not torch.is_grad_enabled() or self._model not in (None, id(module)):
                return
            size = leading_size(inputs)
            if size and next(module.parameters(), None) is not None:
                self._model, self.input_size = id(module), size
                if hasattr(module, "_orig_mod"):  # torch.compile would build this hook into its graph.
                    self.stop_watching_inputs()

        torch.autograd.backward = backward
        self._forward_hook = torch.nn.modules.module.register_module_forward_pre_hook(guarded(before_forward))

    def stop_watching_inputs(self) -> None:
        # A global hook takes every module call off its fast path, so it goes before the timing starts.
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _note_loss(self, loss: Any) -> None:
        self.stop_watching_inputs()
        if hasattr(loss, "numel") and loss.numel() == 1:
            self._latest_loss = float(loss.detach())

    def step_taken(self) -> None:
        if self._latest_loss is not None:
            self.losses.append(self._latest_loss)
            self._latest_loss = None
