"""nn.GRU, nn.RNN and nn.LSTM, padded or packed, with each layer's loop over time in C.

All that does not depend on the step before is one large matrix product of torch's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..core.torch_dispatcher import never_compiled
from . import native, packing, timing
from .operators import gradients_of, ordinary, ordinary_backward, replace_composite, torchs_own

_GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}  # in the order of rnn.h's enum
# Fewer steps do not repay the copy of the weights that each call makes.
FEWEST_STEPS = 4
# torch gives a padded LSTM to oneDNN, which is the fixed choice for fewer hidden values than this.
SMALLEST_LSTM = 2048


class _Shape(NamedTuple):
    cell: str
    batch_sizes: list[int]
    hidden: int
    directions: int
    biased: bool

    def for_c(self, direction: int) -> tuple[Any, tuple[int, ...]]:
        """The sizes, and the row at which each step starts."""
        cell = (list(_GATES).index(self.cell), _GATES[self.cell], self.hidden)
        steps = (self.batch_sizes[0], len(self.batch_sizes), direction, self.directions * self.hidden)
        return native.RnnSizes(*cell, *steps), tuple(accumulate(self.batch_sizes, initial=0))


def install() -> None:
    for cell in _GATES:
        replace_composite(f"aten::{cell}.input", partial(_padded, cell))
        replace_composite(f"aten::{cell}.data", partial(_packed, cell))


def _padded(cell: str, x: Any, *arguments: Any) -> Any:
    *arguments, batch_first = arguments  # type: ignore[assignment]
    if not ordinary(x) or x.dim() != 3:
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    result = _layers(cell, x, [x.shape[1]] * x.shape[0], *arguments)
    if result is NotImplemented:
        return result
    return (result[0].transpose_(0, 1) if batch_first else result[0]), *result[1:]


def _packed(cell: str, x: Any, batch_sizes: Any, *arguments: Any) -> Any:
    sizes = packing.sizes_of(x, batch_sizes)
    return _layers(cell, x, sizes, *arguments) if sizes and x.dim() == 2 else NotImplemented


def _layers(
    cell: str,
    x: Any,
    batch_sizes: list[int],
    state: Any,
    weights: list[Any],
    biased: bool,
    layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
) -> Any:
    states = list(state) if cell == "lstm" else [state]
    if not (len(batch_sizes) >= FEWEST_STEPS and ordinary(*states, *weights) and states and states[0].dim() == 3):
        return NotImplemented
    shape = _Shape(cell, batch_sizes, states[0].shape[2], 1 + bidirectional, biased)
    if not _shapes_fit(shape, x, states, weights, layers):
        return NotImplemented
    padded = x.dim() == 3

    def ours(x: Any, *weights: Any) -> Any:
        return _stack(shape, x, [each.detach().clone() for each in states], weights, 0.0)[0]

    def torchs(x: Any, *weights: Any) -> Any:
        first = [each.detach().clone() for each in states]
        rest = first if cell == "lstm" else first[0], weights, biased, layers, 0.0, train, bidirectional
        if padded:
            return torchs_own(f"aten::{cell}.input")(x, *rest, False)[0]
        return torchs_own(f"aten::{cell}.data")(x, torch.tensor(batch_sizes, device="cpu"), *rest)[0]

    # Timed without dropout, whose masks are the same either way.
    key = cell, padded, train, bidirectional, layers, len(batch_sizes), batch_sizes[0], x.shape[-1], shape.hidden
    likely = not (cell == "lstm" and padded and sum(batch_sizes) * shape.hidden < SMALLEST_LSTM)
    if not timing.wins("rnn", key, *(timing.step(way, (x, *weights), train) for way in (ours, torchs)), likely=likely):
        return NotImplemented
    return _stack(shape, x, states, weights, p if train else 0.0)


def _stack(shape: _Shape, x: Any, states: list[Any], weights: Sequence[Any], p: float) -> Any:
    layers = len(states[0]) // shape.directions
    last, each = [], len(weights) // layers
    for layer in range(layers):
        if layer and p:
            x = torch.dropout(x, p, True)
        first = [state.narrow(0, layer * shape.directions, shape.directions).contiguous() for state in states]
        x, *ends = _Layer.apply(shape, *_safe_to_keep(shape, x, first, weights[layer * each : (layer + 1) * each]))
        last.append(ends)
    return x, *map(torch.cat, zip(*last))


def _safe_to_keep(shape: _Shape, x: Any, states: list[Any], weights: Sequence[Any]) -> list[Any]:
    """A layer keeps all its inputs, for second derivatives. These are copies where torch lets a script change one."""
    if not torch.is_grad_enabled():
        return [x.contiguous(), *states, *weights]
    tensors = [x.contiguous() if weights[0].requires_grad else x.clone(memory_format=torch.contiguous_format), *states]
    for w_ih, w_hh, *biases in _apart(shape, [*states, *weights])[1]:
        tensors += w_ih if x.requires_grad else w_ih.clone(), w_hh, *(bias.clone() for bias in biases)
    return tensors


def _shapes_fit(shape: _Shape, x: Any, states: list[Any], weights: list[Any], layers: int) -> bool:
    """An LSTM with projections does not."""
    hidden, wide = shape.hidden, _GATES[shape.cell] * shape.hidden
    state = layers * shape.directions, shape.batch_sizes[0], hidden
    expected: list[tuple[int, ...]] = [state, state] if shape.cell == "lstm" else [state]
    for inputs in [x.shape[-1], *[shape.directions * hidden] * (layers - 1)]:
        expected += [(wide, inputs), (wide, hidden), *([(wide,), (wide,)] if shape.biased else [])] * shape.directions
    filled = min(shape.batch_sizes[-1], hidden, layers, x.shape[-1]) > 0
    return filled and [tensor.shape for tensor in (*states, *weights)] == expected


def _apart(shape: _Shape, tensors: Any) -> tuple[Any, list[Any]]:
    """A layer's states, and each direction's w_ih, w_hh and perhaps b_ih, b_hh."""
    states, each = 2 if shape.cell == "lstm" else 1, 4 if shape.biased else 2
    return tensors[:states], [tensors[at : at + each] for at in range(states, len(tensors), each)]


class _Layer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, shape: _Shape, x: Any, *tensors: Any) -> Any:
        first, directions = _apart(shape, tensors)
        states = [state.clone(memory_format=torch.contiguous_format) for state in first]
        rows = x.flatten(0, -2)
        kept: list[Any] = []
        out = x.new_empty(*x.shape[:-1], shape.directions * shape.hidden)
        for direction, (w_ih, w_hh, *biases) in enumerate(directions):
            gates = torch.nn.functional.linear(rows, w_ih, *biases[:1]).contiguous()
            # The earlier h; in a GRU or an LSTM, one more value; in an LSTM, the earlier c.
            history = x.new_empty(max(1, _GATES[shape.cell] - 1), len(rows), shape.hidden)
            kept += gates, history
            native.rnn(
                *shape.for_c(direction),
                w_hh.contiguous(),
                biases[1].contiguous() if biases else x.new_zeros(len(w_hh)),
                gates,
                *_histories(history),
                states[0][direction],
                states[-1][direction],
                out[..., direction * shape.hidden :],
            )
        ctx.shape = shape
        ctx.save_for_backward(x, *tensors, *kept)
        return out, *states

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> Any:
        shape, saved, wanted = ctx.shape, ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, kept = saved[: len(wanted)], saved[len(wanted) :]
        if not ordinary_backward(*gradients, *saved):
            return None, *gradients_of(partial(_reference, shape), inputs, gradients, wanted)
        dout, rows = gradients[0].contiguous(), inputs[0].flatten(0, -2)
        dstates = [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients[1:]]
        dx = None
        dweights: list[Any] = []
        for direction, (weights, wants) in enumerate(zip(_apart(shape, inputs[1:])[1], _apart(shape, wanted[1:])[1])):
            gates, history = (tensor.contiguous() for tensor in kept[2 * direction : 2 * direction + 2])
            dinput = torch.empty_like(gates)
            drecurrent = torch.empty_like(gates) if shape.cell == "gru" else dinput
            sums = gates.new_zeros(shape.batch_sizes[0], 2, gates.shape[1])
            native.rnn_backward(
                *shape.for_c(direction),
                weights[1].contiguous(),
                gates,
                *_histories(history),
                dstates[0][direction],
                dstates[-1][direction],
                dout[..., direction * shape.hidden :],
                dinput,
                drecurrent,
                sums,
            )
            if wanted[0]:
                dx = dinput @ weights[0] if dx is None else dx.addmm_(dinput, weights[0])
            dweights += dinput.T @ rows if wants[0] else None, drecurrent.T @ history[0] if wants[1] else None
            dweights += [sums[:, part].sum(0) for part in range(2 * shape.biased)]
        return None, None if dx is None else dx.view_as(inputs[0]), *dstates, *dweights


def _histories(history: Any) -> list[Any]:
    """Three, for C. A cell does not touch those that it lacks."""
    return [history[min(index, len(history) - 1)] for index in range(3)]


def _reference(shape: _Shape, x: Any, *tensors: Any) -> Any:
    states, directions = _apart(shape, tensors)
    out, *last = torchs_own(f"aten::{shape.cell}.data")(
        x.flatten(0, -2),
        torch.tensor(shape.batch_sizes, device="cpu"),
        states if shape.cell == "lstm" else states[0],
        [weight for weights in directions for weight in weights],
        *(shape.biased, 1, 0.0, True, shape.directions == 2),
    )
    return out.view(*x.shape[:-1], -1), *last


def samples() -> list[Any]:
    def layer(cell: str, x: Any, h: Any, *weights: Any) -> Any:
        return getattr(torch, cell)(x, [h, h] if cell == "lstm" else h, weights, True, 1, 0.0, True, True, False)

    def inputs(wide: int) -> list[Any]:
        return [torch.randn(shape) / 4 for shape in [(8, 7, 5), (2, 7, 37), *[(wide, 5), (wide, 37), wide, wide] * 2]]

    return [(partial(layer, cell), inputs(37 * gates)) for cell, gates in _GATES.items() if cell != "rnn_relu"]
