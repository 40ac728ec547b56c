"""bfloat16 inside the model, fp32 for all that the script sees: results, weights and gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .nested import map_tensors


def suits(model: Any) -> bool:
    """Not a loss or a transform, which have no weights, nor a model whose precision the script chose."""
    kinds = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return kinds == {torch.float32}


def chosen_by_script(inputs: list[Any]) -> bool:
    return bool(torch.is_autocast_enabled("cpu")) or any(tensor.dtype is torch.bfloat16 for tensor in inputs)


def in_bf16(call: Callable[[], Any]) -> Any:
    # Autocast's cache would hand a weight that was cast under no_grad to a later use that needs its gradient.
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        result = call()
    return map_tensors(widened, result)


def widened(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


def allow_numpy() -> None:
    """NumPy has no bf16, and hooks hand the script activations from inside the model."""
    to_numpy = torch.Tensor.numpy

    def numpy(tensor: Any, /, **options: Any) -> Any:
        return to_numpy(widened(tensor), **options)

    torch.Tensor.numpy = numpy
