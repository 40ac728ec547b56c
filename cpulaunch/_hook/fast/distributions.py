"""torch.distributions: its checks of arguments as one look at each tensor, and its commonest formulas as one node.

A check that does not plainly pass is left to torch, which raises the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from inspect import getattr_static
from typing import Any

import torch
from torch.distributions import Categorical, Distribution, Normal, constraints
from torch.distributions.utils import lazy_property

from ..core import torch_classes as classes
from . import handles, programs
from .expressions import Expression
from .operators import ran
from .shortcuts import shortcut

_CLOSED, _OPEN_BELOW, _INTEGERS, _SIMPLEX = range(4)  # as in distributions.h
# For each class of constraints: the kind of interval, and the bounds that the constraint does not hold itself.
_INTERVALS = {
    type(constraints.real): (_CLOSED, -math.inf, math.inf),
    constraints.greater_than: (_OPEN_BELOW, None, math.inf),
    constraints.greater_than_eq: (_CLOSED, None, math.inf),
    constraints.interval: (_CLOSED, None, None),
    constraints.integer_interval: (_INTEGERS, None, None),
    type(constraints.nonnegative_integer): (_INTEGERS, None, math.inf),
    type(constraints.boolean): (_INTEGERS, 0, 1),
    type(constraints.simplex): (_SIMPLEX, 0, math.inf),
}
_NUMBERS = (int, float)
_WIDEST = 256  # each width has a program
_SCALAR = torch.Size()
_torchs_init = Distribution.__init__
_all_within: Any = None


def install() -> None:
    global _all_within
    programs.connect()
    _all_within = handles.builtin("all_within", handles.constant("dtype_int64"))
    shortcut("torch.distributions.distribution:Distribution.__init__", _init)
    shortcut(classes.VALIDATE_SAMPLE, _validate_sample)
    shortcut("torch.distributions.categorical:Categorical.__init__", _categorical)
    shortcut("torch.distributions.categorical:Categorical.entropy", _entropy)
    shortcut("torch.distributions.categorical:Categorical.log_prob", _log_mass)
    shortcut("torch.distributions.categorical:Categorical.sample", _draw)
    shortcut("torch.distributions.normal:Normal.log_prob", _log_density)


def _holds(constraint: Any, value: Any) -> bool:
    kind = type(constraint)
    if kind is constraints.independent:
        base = constraint.base_constraint
        return _holds(base, value) and value.dim() >= constraint.reinterpreted_batch_ndims + base.event_dim
    if kind not in _INTERVALS:
        return False
    interval, low, high = _INTERVALS[kind]
    low, high = constraint.lower_bound if low is None else low, constraint.upper_bound if high is None else high
    return type(low) in _NUMBERS and type(high) in _NUMBERS and _all_within(value, low, high, interval)


@lru_cache(256)
def _is_lazy(kind: type, name: str) -> bool:
    return isinstance(getattr_static(kind, name, None), lazy_property)


def _init(self: Any, batch_shape: Any = _SCALAR, event_shape: Any = _SCALAR, validate_args: Any = None) -> Any:
    state, table = vars(self), type(self).arg_constraints
    validates = classes.validates(self) if validate_args is None else validate_args
    if not validates or type(table) is not dict or "arg_constraints" in state:
        return NotImplemented
    for name, constraint in table.items():
        if not (_holds(constraint, state[name]) if name in state else _is_lazy(self.__class__, name)):
            return NotImplemented
    ran["distributions"] += 1
    return classes.init_unvalidated(_torchs_init, self, (batch_shape, event_shape), validate_args)


def _validate_sample(self: Any, value: Any) -> Any:
    if type(value) is not torch.Tensor or value.shape != classes.shape_of_a_sample(self):
        return NotImplemented
    try:
        return None if _holds(self.support, value) else NotImplemented
    except NotImplementedError:
        return NotImplemented


def _computed(formula: Callable[[Expression, int], int], x: Any, *others: Any) -> Any:
    if type(x) is not torch.Tensor or not (shape := x.shape) or not 0 < shape[-1] <= _WIDEST:
        return NotImplemented
    # A vector of elements is taken as rows, since its length is likely to change.
    outputs = programs.run(_program(formula, 0 if others and len(shape) == 1 else shape[-1]), None, x, *others)
    if outputs is None:
        return NotImplemented
    ran["distributions"] += 1
    return outputs[0]


@lru_cache(None)
def _program(formula: Callable[[Expression, int], int], width: int) -> programs.Program:
    expression = Expression()
    return programs.Program(expression, [formula(expression, expression.input(width))])


def _normalized(e: Expression, logits: int) -> int:
    return e.sub(logits, e.widen(e.add("logsumexp", logits, width=0), logits))


def _entropy_of(e: Expression, logits: int) -> int:
    return e.add("row_sums", e.mul(e.add("floor", logits), e.add("exp", _normalized(e, logits)), -1), width=0)


def _log_density_of(e: Expression, value: int) -> int:
    mean, scale = (e.input(e.steps[value].width) for _ in range(2))
    score = e.add("div", e.sub(value, mean), scale)
    return e.mul(score, score, -0.5, e.add("affine", e.add("log", scale), alpha=-1, beta=-math.log(2 * math.pi) / 2))


def _categorical(self: Any, probs: Any = None, logits: Any = None, validate_args: Any = None) -> Any:
    if probs is not None or (normalized := _computed(_normalized, logits)) is NotImplemented:
        return NotImplemented
    return classes.init_categorical(Categorical, self, normalized, validate_args)


def _entropy(self: Any) -> Any:
    """Once the probabilities have been computed, a script may have changed or hooked them."""
    is_plain = type(self) is Categorical and "probs" not in vars(self)
    return _computed(_entropy_of, self.logits) if is_plain else NotImplemented


def _log_mass(self: Any, value: Any) -> Any:
    if type(self) is not Categorical or type(value) is not torch.Tensor or value.dtype is not torch.int64:
        return NotImplemented
    classes.validate_sample(self, value)
    logits = self.logits
    if type(logits) is not torch.Tensor or value.shape != logits.shape[:-1]:
        return NotImplemented
    return logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)


def _draw(self: Any, sample_shape: Any = _SCALAR) -> Any:
    """As torch.multinomial draws one sample, from the same random numbers, but without its checks."""
    if type(self) is not Categorical or sample_shape != () or not _holds(constraints.simplex, probs := self.probs):
        return NotImplemented
    if not probs.is_contiguous() or probs.shape[:-1] != self.batch_shape:
        return NotImplemented
    return (probs.detach() / torch.empty_like(probs).exponential_()).argmax(-1)


def _log_density(self: Any, value: Any) -> Any:
    if (
        type(self) is not Normal
        or (result := _computed(_log_density_of, value, self.loc, self.scale)) is NotImplemented
    ):
        return NotImplemented
    classes.validate_sample(self, value)
    return result


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def policies(logits: Any, mean: Any, actions: Any) -> list[Any]:
        choice, normal = Categorical(logits=logits), Normal(mean, logits[0].exp())
        found = [choice.entropy(), choice.log_prob(actions), choice.probs, normal.log_prob(logits)]
        torch.manual_seed(0)
        drawn = choice.sample()
        torch.manual_seed(0)
        return [*found, (drawn == torch.multinomial(choice.probs, 1, True)[:, 0]).float()]

    return [(policies, (torch.randn(9, 5), torch.randn(9, 5), torch.randint(5, (9,))))]
