"""Log-softmax and cross-entropy over many classes. Their cost is in the passes over memory, so these make fewer."""

from __future__ import annotations

from typing import Any

import torch

from ..core.torch_internals import BACKWARD_KEEPS_GRAPH, never_compiled, resolve
from . import native
from .calls import ordinary, ordinary_backward, replace

FEWEST_CLASSES = 256
SMALLEST, SMALLEST_ALONE = 1 << 18, 1 << 21  # elements of a cross-entropy, and of a log-softmax
_NONE, _MEAN = 0, 1  # torch's codes for `reduction`


def install() -> None:
    replace("aten::log_softmax.int", _log_softmax)
    replace("aten::cross_entropy_loss", _cross_entropy)


def _is_ours(x: Any, smallest: int) -> bool:
    return bool(ordinary(x) and x.numel() >= smallest and x.shape[-1] >= FEWEST_CLASSES and native.load("softmax"))


def _log_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    if dtype in (None, torch.float32) and _is_ours(x, SMALLEST_ALONE) and dim in (-1, x.dim() - 1):
        return _LogSoftmax.apply(x.contiguous())
    return NotImplemented


class _LogSoftmax(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        result = x.new_empty(x.shape)
        native.load("softmax").log_softmax(x, result, x.shape[:-1].numel(), x.shape[-1])
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        (result,) = ctx.saved_tensors
        if not ordinary_backward(gradient, result):
            return gradient - result.exp() * gradient.sum(-1, keepdim=True)
        out, sizes = result.new_empty(result.shape), (result.shape[:-1].numel(), result.shape[-1])
        native.load("softmax").log_softmax_backward(gradient.contiguous(), result.contiguous(), out, *sizes)
        return out


def _cross_entropy(
    logits: Any, targets: Any, weight: Any = None, reduction: int = _MEAN, ignored: int = -100, smoothing: float = 0.0
) -> Any:
    if not (
        _is_ours(logits, SMALLEST)
        and ordinary(targets, dtype=torch.int64)
        and logits.dim() == 2
        and targets.shape == logits.shape[:1]
        and 0 <= smoothing < 1
        and ordinary(weight)
        and (weight is None or (weight.shape == logits.shape[1:] and not weight.requires_grad and not smoothing))
    ):
        return NotImplemented
    classes, shares = targets.clone(memory_format=torch.contiguous_format), logits.new_empty(len(logits) + 1)
    weight = weight if weight is None else weight.contiguous()
    native.load("softmax").share_out(classes, weight, ignored, reduction == _MEAN, shares, *logits.shape)
    if not shares[-1].item():
        return NotImplemented
    trains = logits.requires_grad and torch.is_grad_enabled()
    losses, _ = _CrossEntropy.apply(logits.contiguous(), classes, shares[:-1], smoothing, trains)
    return losses if reduction == _NONE else losses.sum()


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """Computes the gradient with the loss, and keeps it in place of the logits, which the script may still change.

    The gradient is a second output, so that higher derivatives can pass through it.
    """

    @staticmethod
    def forward(ctx: Any, logits: Any, targets: Any, shares: Any, smoothing: float, trains: bool) -> Any:
        losses, slopes = torch.empty_like(shares), logits.new_empty(logits.shape) if trains else None
        native.load("softmax").cross_entropy(logits, targets, shares, smoothing, losses, slopes, *logits.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(slopes, targets, shares)
        ctx.smoothing = smoothing
        return losses, slopes

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dlosses: Any, dslopes: Any) -> Any:
        slopes, targets, shares = ctx.saved_tensors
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
