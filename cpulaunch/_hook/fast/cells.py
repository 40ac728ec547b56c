"""LSTMCell, GRUCell and RNNCell as one or two nodes of autograd's graph, where torch has about a dozen."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from ..core import torch_classes as classes
from . import programs
from .expressions import Expression
from .operators import ran
from .programs import Program
from .shortcuts import shortcut

_GATES: dict[Any, int] = {nn.LSTMCell: 4, nn.GRUCell: 3, nn.RNNCell: 1}
_WEIGHTS = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
_weights_of = itemgetter(*_WEIGHTS)


def install() -> None:
    programs.connect()
    for kind in _GATES:
        shortcut(f"torch.nn.modules.rnn:{kind.__name__}.forward", _step)


def _step(self: Any, input: Any, hx: Any = None) -> Any:
    kind: Any = type(self)
    if kind not in _GATES or type(input) is not torch.Tensor or input.dtype is not torch.float32 or input.dim() > 2:
        return NotImplemented
    try:
        weights = _weights_of(classes.parameters_of(self))
    except KeyError:  # pruning and weight dropout compute one
        return NotImplemented
    is_lstm, has_bias = kind is nn.LSTMCell, weights[1] is not None
    if hx is None:
        states = (input.new_zeros((*input.shape[:-1], self.hidden_size)),) * (1 + is_lstm)
    elif (is_lstm and type(hx) not in (tuple, list)) or has_bias != (weights[3] is not None):
        return NotImplemented
    else:
        states = hx if is_lstm else (hx,)
    first, second = _programs(kind, self.input_size, self.hidden_size, has_bias, vars(self).get("nonlinearity"))
    outputs = None if first is None else programs.run(first, None, input, *states, *weights[:: 2 - has_bias])
    # A node of its own, since a hook on the cell state must see what reaches it through the hidden state.
    hidden = programs.run(second, None, *outputs[:2]) if is_lstm and outputs else outputs
    if hidden is None or outputs is None:
        return NotImplemented
    ran["cells"] += 1
    return (hidden[0], outputs[0]) if is_lstm else hidden[0]


@lru_cache(256)
def _programs(kind: Any, width: int, hidden: int, has_bias: bool, nonlinearity: str | None) -> tuple[Any, Any]:
    if not (width and hidden) or (kind is nn.RNNCell and nonlinearity not in ("tanh", "relu")):
        return None, None
    e, wide = Expression(), _GATES[kind] * hidden
    x, h, c = e.input(width), e.input(hidden), e.input(hidden)

    def gate(gates: int, index: int, **addend: int) -> int:
        return e.add("slice", gates, width=hidden, alpha=index * hidden, **addend)

    of_x = e.layer(x, wide, has_bias)
    if kind is nn.GRUCell:
        of_h = e.layer(h, wide, has_bias)
        reset, update = (e.add("sigmoid", gate(of_x, index, addend=gate(of_h, index))) for index in (0, 1))
        new = e.add("tanh", e.mul(reset, gate(of_h, 2), addend=gate(of_x, 2)))
        return Program(e, [e.mul(e.sub(h, new), update, addend=new)]), None
    both = e.layer(h, wide, has_bias, addend=of_x)
    if kind is nn.RNNCell:
        return Program(e, [e.add(str(nonlinearity), both)]), None
    admit, forget, new, show = (e.add("tanh" if at == 2 else "sigmoid", gate(both, at)) for at in range(4))
    first, e = Program(e, [e.mul(admit, new, addend=e.mul(forget, c)), show]), Expression()
    return first, Program(e, [e.mul(e.add("tanh", e.input(hidden)), e.input(hidden))], first.most_rows)


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def two_steps(kind: Any, x: Any, *weights: Any) -> Any:
        cell = kind(5, 18)
        classes.parameters_of(cell).update(zip(_WEIGHTS, weights))
        return cell(x, cell(x))

    def inputs(wide: int) -> tuple[Any, ...]:
        return tuple(torch.randn(shape) / 3 for shape in ((9, 5), (wide, 5), (wide,), (wide, 18), (wide,)))

    return [(partial(two_steps, kind), inputs(18 * gates)) for kind, gates in _GATES.items()]
