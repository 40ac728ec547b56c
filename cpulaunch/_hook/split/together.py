"""The operators that need the whole batch, done by all shards together: sums, losses, batch norm and random draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .proof import Cut, Part
from .rules import CLASS_LOSSES, EXTREMES, LOSSES
from .team import meeting, this
from .trace import Step, name_of, unnoticed


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    """Stacks the shards' tensors. Each shard gets the same bits, and so takes the same branches."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, topic: object) -> Any:
        ctx.topic = topic
        return torch.stack(meeting().exchange(topic, tensor.detach().clone()))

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
    own = step.function(*args, **kwargs)
    if name == "contains":
        return any(meeting().exchange(step, own))
    if kind in ("mean", "batchmean"):
        own = own * (part.size / part.batch)
    gathered = _Gather.apply(own, step)
    if name in EXTREMES:
        return gathered.amax(0) if name.endswith("max") else gathered.amin(0)
    return getattr(gathered, name)(0) if name in ("all", "any") else gathered.sum(0, dtype=own.dtype)


class _Moments(torch.autograd.Function):  # type: ignore[misc]
    """The mean and variance of each channel, many times faster than torch.var_mean."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        moments = torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0))
        ctx.save_for_backward(x, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        x, moments = ctx.saved_tensors
        by_channel = (-1, *[1] * (x.dim() - 2))
        of_mean, of_variance = gradient * (x.shape[1] / x.numel())
        slope = 2 * of_variance
        return torch.addcmul((of_mean - slope * moments[0]).view(by_channel), x, slope.view(by_channel))


def batch_norm(step: Step, args: Any, kwargs: dict[str, Any], parts: list[Part]) -> tuple[Any, Callable[[], None]]:
    """The result with the whole batch's statistics, and a function that updates the running ones."""
    x, running_mean, running_variance = args
    with unnoticed():
        wide = x[...].to(torch.promote_types(x.dtype, torch.float32))
    means, variances = _Gather.apply(_Moments.apply(wide), step).unbind(1)
    shares = means.new_tensor([[part.size / part.batch] for part in parts])
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    # The kernel takes statistics as constants. What depends on them goes into its weight and bias.
    fixed_mean, fixed_variance = mean.detach(), variance.detach()
    scale = (variance + kwargs["eps"]).rsqrt()
    weighted = scale if kwargs["weight"] is None else scale * kwargs["weight"]
    weight, bias = weighted / scale.detach(), (fixed_mean - mean) * weighted
    if kwargs["bias"] is not None:
        bias = bias + kwargs["bias"]
    result = step.function(x, fixed_mean, fixed_variance, weight, bias, training=False, eps=kwargs["eps"])
    count, momentum = torch.Size(step.args[0].shape).numel() // len(mean), kwargs["momentum"]

    def update() -> None:
        for running, now in (running_mean, fixed_mean), (running_variance, fixed_variance * count / (count - 1)):
            if running is not None:  # as in torch, the version stays: an earlier call may have saved the buffer
                running.data.lerp_(now.to(running.dtype), momentum)

    return result, update


def draw(step: Step, args: Any, kwargs: dict[str, Any], part: Part, cut: Cut | None) -> Any:
    """This shard's part of the numbers that a whole call would draw."""

    def for_all() -> Any:
        if not step.operands:
            return step.function(*step.args, **step.kwargs)
        whole = torch.empty_strided(step.operands[0].shape, step.strides, dtype=step.operands[0].dtype)
        return step.function(whole, *args[1:], **kwargs)

    own = part.of(meeting().once(step, for_all).detach(), cut)
    return args[0].copy_(own) if name_of(step.function)[1] else own.clone()


def draw_mask(mask: Any, p: float, part: Part, cut: Cut | None, fill: Callable[[Any, float], Any]) -> Any:
    """The same for a dropout mask, which torch draws inside an operator, in the order of its memory."""

    def for_all() -> Any:
        shape = [n // part.size * part.batch if cut and dim == cut.dim else n for dim, n in enumerate(mask.shape)]
        order = sorted(range(mask.dim()), key=lambda dim: -mask.stride(dim))
        return fill(torch.empty_permuted(shape, order, dtype=mask.dtype), p)

    return mask.copy_(part.of(meeting().once(p, for_all), cut))
