"""Expressions over the rows of a batch, and their derivatives.

The derivative of each operation is made of these operations again, so an expression has derivatives of any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

ABSENT = -1
BATCH, VECTOR = 0, -1  # the heights of [rows of the batch, width] and of [width]
aten = torch.ops.aten


class Step(NamedTuple):
    """operation(a, b, alpha, beta) + addend. A value is known by the index of its step."""

    operation: str
    height: int
    width: int  # 0 for one number a row, with no dimension of its own
    a: int = ABSENT
    b: int = ABSENT
    addend: int = ABSENT
    alpha: float = 0.0
    beta: float = 0.0

    def operands(self) -> list[int]:
        return [value for value in (self.a, self.b, self.addend) if value != ABSENT]


class Expression:
    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)

    def input(self, width: int, height: int = BATCH) -> int:
        return self.add("input", width=width, height=height)

    def add(
        self, operation: str, a: int = ABSENT, b: int = ABSENT, *, width: int = -1, height: int = BATCH, **rest: Any
    ) -> int:
        self.steps.append(Step(operation, height, self.steps[a].width if width < 0 else width, a, b, **rest))
        return len(self.steps) - 1

    def mul(self, a: int, b: int, alpha: float = 1, addend: int = ABSENT) -> int:
        return self.add("mul", a, b, alpha=alpha, addend=addend)

    def sub(self, a: int, b: int) -> int:
        return self.add("affine", b, alpha=-1, addend=a)

    def widen(self, a: int, like: int) -> int:
        return self.add("widen", a, width=self.steps[like].width)

    def layer(self, x: int, width: int, has_bias: bool, addend: int = ABSENT) -> int:
        """Adds the inputs weight and bias."""
        weight = self.input(self.steps[x].width, width)
        if has_bias:
            addend = self.add("spread", self.input(width, VECTOR), addend=addend)
        return self.add("linear", x, weight, width=width, addend=addend)

    def needed_for(self, results: Iterable[int]) -> list[int]:
        needed = set(results)
        for value in reversed(range(len(self.steps))):
            if value in needed:
                needed.update(self.steps[value].operands())
        return sorted(needed)

    def depending_on(self, inputs: Iterable[int]) -> set[int]:
        found = set(inputs)
        for value, step in enumerate(self.steps):
            if not found.isdisjoint(step.operands()):
                found.add(value)
        return found

    def derivative(self, given: Iterable[int], wanted: Collection[int]) -> tuple[Expression, dict[int, int]]:
        """The new expression's inputs are all values of this one, then the gradient of each `given` value.

        Also returns the gradients of the `wanted` inputs, but for those that the given values do not depend on.
        """
        back = Expression(Step("input", step.height, step.width) for step in self.steps)
        gradients = {value: back.input(self.steps[value].width, self.steps[value].height) for value in given}
        active = self.depending_on(wanted)
        for value, step in reversed(list(enumerate(self.steps))):
            if value not in gradients or not step.operands():
                continue
            for operand, rule in (*zip((step.a, step.b), OPERATIONS[step.operation][1:]), (step.addend, _unchanged)):
                if operand in active:
                    count, earlier = len(back.steps), gradients.get(operand, ABSENT)
                    part = rule(back, gradients[value], step, value)
                    if earlier != ABSENT:
                        if part < count or back.steps[part].addend != ABSENT:
                            part = back.add("affine", part, alpha=1)
                        back.steps[part] = back.steps[part]._replace(addend=earlier)
                    gradients[operand] = part
        return back, {value: gradients[value] for value in wanted if value in gradients}

    def in_torch(self, inputs: dict[int, Any], results: list[int], leading: list[int]) -> list[Any]:
        """With torch's own operators, for tensors and modes that C does not know. `leading` is the batch's shape."""
        values: dict[int, Any] = {ABSENT: None, **inputs}
        for value in self.needed_for(results):
            if (step := self.steps[value]).operation != "input":
                found = OPERATIONS[step.operation][0](values[step.a], values[step.b], step)
                found = found.expand(*leading, step.width) if step.operation in ("spread", "zero") else found
                values[value] = found if step.addend == ABSENT else found + values[step.addend]
        return [values[value] for value in results]


def _flat(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1])


def _linear(back: Expression, x: int, weight: int) -> int:
    return back.add("linear", x, weight, width=back.steps[weight].height)


def _linear_back(back: Expression, x: int, weight: int) -> int:
    return back.add("linear_back", x, weight, width=back.steps[weight].width)


def _outer(back: Expression, a: int, b: int) -> int:
    return back.add("outer", a, b, height=back.steps[a].width, width=back.steps[b].width)


def _through_result(back: Expression, g: int, step: Step, result: int) -> int:
    return back.add(f"{step.operation}_back", g, result, alpha=step.alpha)


def _unchanged(back: Expression, g: int, step: Step, result: int) -> int:
    return g


def _same(back: Expression, g: int, step: Step, result: int) -> int:
    """For an operation that is linear in `a`, element by element."""
    return back.add(step.operation, g, step.b, alpha=step.alpha)


def _zero(back: Expression, g: int, step: Step, result: int) -> int:
    """Not absent, as in torch: an optimizer decays the weights that get a gradient of zeros."""
    return back.add("zero", width=step.width)


def _elu_curve(back: Expression, g: int, step: Step, result: int) -> int:
    both = back.mul(g, step.a)
    return back.sub(both, back.add("relu_back", both, step.b))


# By the order of programs.h: how torch computes it from (a, b, step), then the gradients of `a` and of `b` from
# (the new expression, the result's gradient, step, the result).
OPERATIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "linear": (
        lambda a, b, s: a @ b.mT,
        lambda e, g, s, y: _linear_back(e, g, s.b),
        lambda e, g, s, y: _outer(e, g, s.a),
    ),
    "linear_back": (lambda a, b, s: a @ b, lambda e, g, s, y: _linear(e, g, s.b), lambda e, g, s, y: _outer(e, s.a, g)),
    "outer": (
        lambda a, b, s: _flat(a).mT @ _flat(b),
        lambda e, g, s, y: _linear(e, s.b, g),
        lambda e, g, s, y: _linear_back(e, s.a, g),
    ),
    "column_sums": (lambda a, b, s: _flat(a).sum(0), lambda e, g, s, y: e.add("spread", g)),
    "spread": (lambda a, b, s: a, lambda e, g, s, y: e.add("column_sums", g, height=VECTOR)),
    "slice": (
        lambda a, b, s: a.narrow(-1, s.alpha, s.width),
        lambda e, g, s, y: e.add("place", g, width=e.steps[s.a].width, alpha=s.alpha),
    ),
    "place": (
        lambda a, b, s: functional.pad(a, (s.alpha, s.width - s.alpha - a.shape[-1])),
        lambda e, g, s, y: e.add("slice", g, width=e.steps[s.a].width, alpha=s.alpha),
    ),
    "zero": (lambda a, b, s: torch.zeros((), dtype=torch.float32, device="cpu"),),
    "affine": (lambda a, b, s: a * s.alpha + s.beta, _same),
    "mul": (lambda a, b, s: a * b * s.alpha, _same, lambda e, g, s, y: e.mul(g, s.a, s.alpha)),
    "tanh": (lambda a, b, s: a.tanh(), _through_result),
    "tanh_back": (lambda a, b, s: aten.tanh_backward(a, b), _same, lambda e, g, s, y: e.mul(e.mul(g, s.a), s.b, -2)),
    "sigmoid": (lambda a, b, s: a.sigmoid(), _through_result),
    "sigmoid_back": (
        lambda a, b, s: aten.sigmoid_backward(a, b),
        _same,
        lambda e, g, s, y: e.mul(e.mul(g, s.a), e.add("affine", s.b, alpha=-2, beta=1)),
    ),
    "relu": (lambda a, b, s: a.relu(), _through_result),
    "relu_back": (lambda a, b, s: aten.threshold_backward(a, b, 0), _same, _zero),
    "leaky": (lambda a, b, s: functional.leaky_relu(a, s.alpha), _through_result),
    "leaky_back": (lambda a, b, s: torch.where(b > 0, a, a * s.alpha), _same, _zero),
    "elu": (lambda a, b, s: functional.elu(a, s.alpha), _through_result),
    "elu_back": (lambda a, b, s: torch.where(b <= 0, a * (b + s.alpha), a), _same, _elu_curve),
    "softplus": (lambda a, b, s: functional.softplus(a), lambda e, g, s, y: e.mul(g, e.add("sigmoid", s.a))),
    "normal_cdf": (
        lambda a, b, s: torch.special.ndtr(a),
        lambda e, g, s, y: e.mul(g, e.add("exp", e.mul(s.a, s.a, -0.5)), 1 / math.sqrt(2 * math.pi)),
    ),
    "exp": (lambda a, b, s: a.exp(), lambda e, g, s, y: e.mul(g, y)),  # of no more than 88
    "log": (lambda a, b, s: a.log(), lambda e, g, s, y: e.add("div", g, s.a)),
    "div": (lambda a, b, s: a / b, _same, lambda e, g, s, y: e.mul(e.add("div", g, s.b), y, -1)),
    "floor": (lambda a, b, s: a.clamp(min=torch.finfo(a.dtype).min), _unchanged),  # for what is multiplied by 0 there
    "row_sums": (lambda a, b, s: a.sum(-1), lambda e, g, s, y: e.widen(g, s.a)),
    "widen": (lambda a, b, s: a[..., None].expand(*a.shape, s.width), lambda e, g, s, y: e.add("row_sums", g, width=0)),
    "logsumexp": (
        lambda a, b, s: a.logsumexp(-1),
        lambda e, g, s, y: e.mul(e.widen(g, s.a), e.add("exp", e.sub(s.a, e.widen(y, s.a)))),
    ),
}
