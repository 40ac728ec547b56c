"""Log-softmax and cross-entropy over many classes. Their cost is in the passes over memory, so these make fewer."""

from __future__ import annotations

from typing import Any

import torch

from ..core.torch_dispatcher import never_compiled
from ..core.torch_internals import BACKWARD_KEEPS_GRAPH, resolve
from . import native
from .operators import ordinary, ordinary_backward, replace_composite, replace_kernel

FEWEST_CLASSES = 256
SMALLEST, SMALLEST_ALONE = 1 << 18, 1 << 21  # elements of a cross-entropy, and of a log-softmax
_NONE, _MEAN = 0, 1  # torch's codes for `reduction`


def install() -> None:
    replace_kernel("aten::_log_softmax", _log_softmax, smallest=SMALLEST_ALONE)
    replace_kernel("aten::_log_softmax_backward_data", _log_softmax_backward, smallest=SMALLEST_ALONE)
    replace_composite("aten::cross_entropy_loss", _cross_entropy, smallest=SMALLEST)


def _over_many_classes(x: Any, dim: int) -> bool:
    return bool(dim in (-1, x.dim() - 1) and x.shape[-1] >= FEWEST_CLASSES)


def _log_softmax(x: Any, dim: int, widens: bool) -> Any:
    if widens or not _over_many_classes(x, dim):
        return NotImplemented
    result = x.new_empty(x.shape)
    native.log_softmax(x.contiguous(), result, x.shape[:-1].numel(), x.shape[-1])
    return result


def _log_softmax_backward(gradient: Any, result: Any, dim: int, dtype: Any) -> Any:
    if not (
        dtype is result.dtype is gradient.dtype and gradient.shape == result.shape and _over_many_classes(result, dim)
    ):
        return NotImplemented
    out, sizes = result.new_empty(result.shape), (result.shape[:-1].numel(), result.shape[-1])
    native.log_softmax_backward(gradient.contiguous(), result.contiguous(), out, *sizes)
    return out


def _cross_entropy(
    logits: Any, targets: Any, weight: Any = None, reduction: int = _MEAN, ignored: int = -100, smoothing: float = 0.0
) -> Any:
    if not (
        ordinary(logits, weight)
        and _over_many_classes(logits, 1)
        and ordinary(targets, dtype=torch.int64)
        and targets.shape == logits.shape[:1]
        and 0 <= smoothing < 1
        and (weight is None or (weight.shape == logits.shape[1:] and not weight.requires_grad and not smoothing))
    ):
        return NotImplemented
    classes, shares = targets.clone(memory_format=torch.contiguous_format), logits.new_empty(len(logits))
    weight = weight if weight is None else weight.contiguous()
    if not native.cross_entropy_shares(classes, weight, ignored, reduction == _MEAN, shares, *logits.shape):
        return NotImplemented
    trains = logits.requires_grad and torch.is_grad_enabled()
    losses, _ = _CrossEntropy.apply(logits.contiguous(), classes, shares, smoothing, trains)
    return losses if reduction == _NONE else losses.sum()


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """Computes the gradient with the loss, and keeps it in place of the logits, which the script may still change.

    The gradient is a second output, so that higher derivatives can pass through it.
    """

    @staticmethod
    def forward(ctx: Any, logits: Any, targets: Any, shares: Any, smoothing: float, trains: bool) -> Any:
        losses, slopes = torch.empty_like(shares), logits.new_empty(logits.shape) if trains else None
        native.cross_entropy(logits, targets, shares, smoothing, losses, slopes, *logits.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(slopes, targets, shares)
        ctx.smoothing = smoothing
        return losses, slopes

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dlosses: Any, dslopes: Any) -> Any:
        slopes, targets, shares = ctx.saved_tensors
        if dlosses is not None:
            dlosses = dlosses.where(targets >= 0, 1)  # not even a NaN reaches an ignored row
        if dlosses is None:
            result = None
        elif not ordinary_backward(dlosses, slopes) or dslopes is not None or resolve(BACKWARD_KEEPS_GRAPH)():
            result = slopes * dlosses[:, None]
        else:
            result = slopes.detach() if (dlosses == 1).all() else slopes.detach().mul_(dlosses[:, None])
        if dslopes is not None:
            classes, shares = slopes.shape[1], shares[:, None]
            hot = targets[:, None] == torch.arange(classes, device="cpu")
            scaled = slopes + shares * hot * (1 - ctx.smoothing) + shares * (ctx.smoothing / classes)  # share * softmax
            curvature = scaled * (dslopes - (scaled * dslopes).sum(1, keepdim=True) / shares.where(shares != 0, 1))
            result = curvature if result is None else result + curvature
        return result, None, None, None, None


def samples() -> list[Any]:
    functional, targets = torch.nn.functional, torch.randint(1001, (270,)).index_fill(0, torch.tensor(5), -100)
    return [
        (lambda x: functional.log_softmax(x, -1), (torch.randn(2100, 1001),)),
        (lambda x: functional.cross_entropy(x, targets, label_smoothing=0.1), (torch.randn(270, 1001),)),
    ]
