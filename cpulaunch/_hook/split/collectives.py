"""The operators that need the whole batch, done by all shards together: sums, losses, batch norm and random draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .proof import Cut, Part
from .rules import CLASS_LOSSES, EXTREMES, LOSSES
from .threads import this
from .trace import Step, name_of

_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    """Stacks the shards' tensors. Each shard gets the same bits, and so takes the same branches."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, topic: object) -> Any:
        ctx.topic = topic
        return torch.stack(this.group.all_gather(topic, tensor.detach().clone()))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _Gather.apply(gradient, (ctx.topic,))[:, this.index].sum(0), None


def reduce(step: Step, args: Any, kwargs: dict[str, Any], part: Part) -> Any:
    """The whole batch's result of an operator in rules.COMBINED."""
    name = step.name
    kind = kwargs["reduction"] if name in LOSSES else name
    if name in CLASS_LOSSES and kind == "mean" and not args[1].is_floating_point():
        # A shard weighs as much as its targets that count, and may have none.
        target, weights = args[1].long(), kwargs["weight"]
        counted = target != kwargs["ignore_index"]
        weight = counted.sum() if weights is None else weights[target[counted]].sum()
        loss = step.function(*args, **{**kwargs, "reduction": "sum"})
        total, weight = _Gather.apply(torch.stack([loss.double(), weight.double()]), step).sum(0)
        return (total / weight).to(loss.dtype)
    if kind == "batchmean":  # the first dimension need not be the batch
        return (
            _Gather.apply(step.function(*args, **{**kwargs, "reduction": "sum"}), step).sum(0) / step.args[0].shape[0]
        )
    own = step.function(*args, **kwargs)
    if name == "contains":
        return any(this.group.all_gather(step, own))
    if kind == "mean":
        own = own * (part.size / part.batch)
    gathered = _Gather.apply(own, step)
    if name in EXTREMES:
        return gathered.amax(0) if name.endswith("max") else gathered.amin(0)
    return getattr(gathered, name)(0) if name in ("all", "any") else gathered.sum(0, dtype=own.dtype)


class _BatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """Normalises by the whole batch's statistics, whose gradient then comes from all shards."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float, step: Step) -> Any:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.eps, ctx.step = eps, step
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        x, weight, mean, variance = ctx.saved_tensors
        count, by_channel = _count(ctx.step), (-1, *[1] * (x.dim() - 2))

        def whole_mean(sums: Any) -> Any:
            return _Gather.apply(sums, ctx.step).sum(0) / count

        if torch.is_grad_enabled():  # for a second derivative, in which the statistics depend on x
            dims = [0, *range(2, x.dim())]
            centred = x - whole_mean(x.sum(dims)).view(by_channel)
            scale = (whole_mean(centred.square().sum(dims)) + ctx.eps).rsqrt().view(by_channel)
            sums = torch.stack([(gradient * centred * scale).sum(dims), gradient.sum(dims)])
            slope, shift = (each.view(by_channel) for each in whole_mean(sums))
            of_x = (gradient - centred * scale * slope - shift) * scale * weight.view(by_channel)
        else:
            scale = (variance + ctx.eps).rsqrt()
            moments, wanted = (None, None, mean, scale), [False, True, True]
            sums = torch.stack(_batch_norm_backward(gradient, x, weight, *moments, True, ctx.eps, wanted)[1:])
            scale = scale * weight
            slope, shift = whole_mean(sums) * -scale
            of_x = torch.batch_norm(x, slope, shift, mean, variance, False, 0.0, ctx.eps, False)
            of_x.addcmul_(gradient, scale.view(by_channel))
        return of_x, *sums, None, None, None, None


def _count(step: Step) -> int:
    """Of the whole batch's values in a channel."""
    shape = step.args[0].shape
    return int(math.prod(shape) // shape[1])


def batch_norm(step: Step, args: Any, kwargs: dict[str, Any], shares: Any) -> tuple[Any, Callable[[], None]]:
    """The result, and a function that updates the running statistics. `shares` are the shards' of the batch."""
    x, running_mean, running_variance = args
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        own = torch.stack(torch.batch_norm_update_stats(x.to(wide), None, None, 0.0))  # far quicker than var_mean
        means, variances = torch.stack(this.group.all_gather(step, own), 1)
        mean = shares.to(wide) @ means
        variance = shares.to(wide) @ (means - mean).square_().add_(variances)
    weight = torch.ones_like(mean) if kwargs["weight"] is None else kwargs["weight"].to(wide)
    bias = torch.zeros_like(mean) if kwargs["bias"] is None else kwargs["bias"].to(wide)
    result = _BatchNorm.apply(x, weight, bias, mean, variance, kwargs["eps"], step)

    def update() -> None:
        for running, now in (running_mean, mean), (running_variance, variance * _count(step) / (_count(step) - 1)):
            if running is not None:  # as in torch, the version stays: an earlier call may have saved the buffer
                running.data.lerp_(now.to(running.dtype), kwargs["momentum"])

    return result, update


def draw(step: Step, args: Any, kwargs: dict[str, Any], part: Part, cut: Cut | None) -> Any:
    """This shard's part of the numbers that a whole call would draw."""

    def for_all() -> Any:
        if not step.operands:
            return step.function(*step.args, **step.kwargs)
        whole = torch.empty_strided(step.operands[0].shape, step.strides, dtype=step.operands[0].dtype)
        return step.function(whole, *args[1:], **kwargs)

    own = part.of(this.group.once(step, for_all).detach(), cut)
    return args[0].copy_(own) if name_of(step.function)[1] else own.clone()


def draw_mask(step: Step, mask: Any, p: float, part: Part, cut: Cut | None, fill: Callable[[Any, float], Any]) -> Any:
    """The same for a dropout mask, which torch draws inside an operator, in the order of its memory."""

    def for_all() -> Any:
        shape = [n // part.size * part.batch if cut and dim == cut.dim else n for dim, n in enumerate(mask.shape)]
        # A mask shaped after an operand has the whole call's layout, which a shard's need not show.
        strides = step.strides if step.name in ("dropout", "bernoulli") else mask.stride()
        order = sorted(range(mask.dim()), key=lambda dim: -strides[dim])
        return fill(torch.empty_permuted(shape, order, dtype=mask.dtype), p)

    return mask.copy_(part.of(this.group.once(p, for_all), cut))
