"""Runs an expression as one native call and one node of autograd's graph. Its backward pass is another such node.

What the backward pass needs of the values in between becomes further outputs of the node. So second derivatives
flow through them as they would through torch's own nodes, and nothing is computed twice.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch.nn import functional

from ..core import torch_classes as classes
from ..core import torch_dispatcher as dispatcher
from . import handles, native
from .expressions import ABSENT, BATCH, OPERATIONS, Expression

# Weights and multiplications of a layer. With more, torch's nodes cost nothing beside its BLAS.
MOST_IN_A_CHAIN, MOST_ALONE = (1 << 18, 1 << 25), (1 << 16, 1 << 22)
NARROW = 1 << 14  # weights. A chain of such layers gains with any number of rows, since its values stay in the cache.
WIDEST = 4096
MOST_ELEMENTS = 1 << 15  # of a value, in a program without weights. It has one thread, and torch's would have more.
_NUMBERS = {name: number for number, name in enumerate((*OPERATIONS, "load", "store"))}
_ANY = 1 << 62

run: Any = None  # (program, None, *inputs) -> the results and further outputs, or None if torch has to do it
_backward: Any = None


def connect() -> tuple[Any, ...]:
    """Returns what the builtins of nodes.h are bound to."""
    global run, _backward
    handles.connect()
    bound = (classes.bare_apply(Fused, _quick_backward), "requires_grad")
    run, _backward = handles.builtin("node_run", bound), handles.builtin("node_backward", bound)
    return bound


class Program(dict[bytes, tuple[Any, ...]]):
    """The `results` of an expression. It takes the inputs that they depend on, in the order of their steps."""

    def __init__(self, expression: Expression, results: Sequence[int], most_rows: int | None = None) -> None:
        self.expression, steps = expression, expression.steps
        self.padded: set[int] = set()  # inputs and results that only pass between our nodes
        self.results: list[int] = []
        for value in results:  # each output is a tensor of its own
            is_taken = value in self.results or steps[value].operation == "input"
            self.results.append(expression.add("affine", value, alpha=1) if is_taken else value)
        self.inputs = [value for value in expression.needed_for(self.results) if steps[value].operation == "input"]
        self.most_rows = _most_rows(expression) if most_rows is None else most_rows

    def in_torch(self, inputs: list[Any], leading: list[int]) -> list[Any]:
        widths = {value: self.expression.steps[value].width for value in self.padded}
        given = {
            value: x.narrow(-1, 0, widths[value]) if value in widths else x for value, x in zip(self.inputs, inputs)
        }
        results = zip(self.results, self.expression.in_torch(given, self.results, leading))
        return [
            functional.pad(x, (0, -widths[value] % native.vector_width())) if value in widths else x
            for value, x in results
        ]

    @dispatcher.never_compiled
    def __missing__(self, wanted: bytes) -> tuple[Any, ...]:
        variant = _Variant(self, list(compress(self.inputs, wanted)))
        tensors = self.inputs + variant.outputs
        saved = tuple(map(tensors.index, variant.saved))
        return self.setdefault(wanted, (ctypes.addressof(variant.code), variant, saved, variant.constants))


def _most_rows(expression: Expression) -> int:
    widest = max(1, *(step.width for step in expression.steps))
    layers = [step.height * step.width for step in expression.steps if step.height > 0]
    most_weights, most_work = MOST_IN_A_CHAIN if len(layers) > 1 else MOST_ALONE
    if widest > WIDEST or max(layers, default=0) > most_weights:
        return 0
    if not layers:
        return MOST_ELEMENTS // widest
    return _ANY if len(layers) > 1 and max(layers) <= NARROW else most_work // max(layers)


class _Variant(dict[Any, tuple[Any, ...]]):
    """A program for one choice of the inputs that require a gradient, and the programs of its backward passes."""

    def __init__(self, program: Program, wanted: list[int]) -> None:
        self._expression, self._inputs, self._wanted = program.expression, program.inputs, wanted
        active, count = self._expression.depending_on(wanted), len(self._expression.steps)
        back, gradients = self._expression.derivative([value for value in program.results if value in active], wanted)
        self.are_weights = [self._expression.steps[value].height != BATCH for value in self._inputs]
        self.saved = [value for value in back.needed_for(gradients.values()) if value < count]
        self.outputs = program.results + [value for value in self.saved if value not in self._inputs + program.results]
        self.constants = tuple(index for index, value in enumerate(self.outputs) if value not in active)
        # Without weights there may be divisions, whose NaNs in the padding would alarm the anomaly mode.
        pads = any(step.height > 0 for step in self._expression.steps)
        self._padded = program.padded | {value for value in self.outputs[len(program.results) :] if pads}
        self.code = _compiled(self._expression, self._inputs, self.outputs, self._padded, program.most_rows)

    @dispatcher.never_compiled
    def __missing__(self, key: Any) -> tuple[Any, ...]:
        """The key says which outputs have a gradient. Inside a tuple, it leaves out the gradients of the weights."""
        given, skipped = (key[0], list(compress(self._inputs, self.are_weights))) if type(key) is tuple else (key, [])
        wanted = [value for value in self._wanted if value not in skipped]
        back, gradients = self._expression.derivative(list(compress(self.outputs, given)), wanted)
        count, program = len(self._expression.steps), Program(back, list(gradients.values()), _ANY)
        origins = [*enumerate((*range(count), *compress(self.outputs, given))), *zip(program.results, gradients)]
        program.padded = {value for value, origin in origins if origin in self._padded}
        given_at = [len(self.saved) + index for index in compress(range(len(given)), given)]
        sources = [self.saved.index(value) if value < count else given_at[value - count] for value in program.inputs]
        places = [list(gradients).index(value) if value in gradients else -1 for value in (None, *self._inputs)]
        return self.setdefault(key, (program, tuple(sources), tuple(places)))


class Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    @classes.skipped_by_compiler
    def forward(context: Any, computed: tuple[Any, ...], *inputs: Any) -> Any:
        context.run, outputs, saved, constants = computed
        context.set_materialize_grads(False)
        context.save_for_backward(*saved)
        if constants:
            context.mark_non_differentiable(*constants)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return _any_backward(context, context.saved_tensors, gradients)


@classes.skipped_by_compiler
def _quick_backward(context: Any, *gradients: Any) -> Any:
    saved = context.saved_tensors
    return _backward(context.run, saved, gradients) or _never_compiled_backward(context, saved, gradients)


def _any_backward(context: Any, saved: tuple[Any, ...], gradients: tuple[Any, ...]) -> Any:
    variant, batch = context.run
    given = bytes(gradient is not None for gradient in gradients)
    # As in `autograd.grad(output, x, create_graph=True)`.
    skips_weights = not classes.runs_any(node for node, _ in compress(context.next_functions, variant.are_weights))
    program, sources, places = variant[(given,) if skips_weights else given]
    inputs = list(map((saved + gradients).__getitem__, sources))
    results = None
    if handles.unobserved():
        results = run(program, batch, *inputs) or run(program, batch, *(x.contiguous() for x in inputs))
    if results is None:
        results = program.in_torch(inputs, memoryview(batch).cast("q").tolist()[1:])
    return tuple(map([*results, None].__getitem__, places))


_never_compiled_backward = dispatcher.never_compiled(_any_backward)


def _compiled(expression: Expression, inputs: list[int], outputs: list[int], padded: set[int], most_rows: int) -> Any:
    """Gives each value a slot, and reuses the buffers of those that are no longer needed."""
    steps, tensors = expression.steps, {value: index for index, value in enumerate(inputs + outputs)}
    order = [value for value in expression.needed_for(outputs) if value not in inputs]
    last_use = {value: value for value in order} | {
        operand: value for value in order for operand in steps[value].operands()
    }
    slots: list[Any] = []
    instructions: list[Any] = []
    slot_of, free = {ABSENT: ABSENT}, defaultdict(list)  # type: ignore[var-annotated]

    def new_slot(value: int) -> None:
        _, height, width, *_ = steps[value]
        buffer = free[width].pop() if height == BATCH and free[width] else len(slots)
        slot_of[value] = len(slots)
        slots.append(native.Slot(height, width or 1, not width, value in padded, tensors.get(value, ABSENT), buffer))

    def move(operation: str, value: int) -> None:
        if steps[value].height == BATCH:
            instructions.append(native.Instruction(_NUMBERS[operation], slot_of[value], ABSENT, ABSENT, ABSENT))

    for value in order:
        step = steps[value]
        for operand in step.operands():
            if operand not in slot_of:
                new_slot(operand)
                move("load", operand)
        ending = {each for each in (value, *step.operands()) if last_use[each] == value and steps[each].height == BATCH}
        if step.addend not in (ABSENT, step.a, step.b, *tensors) and last_use[step.addend] == value:  # adds in place
            slot_of[value] = slot_of[step.addend]
            slots[slot_of[value]].tensor, slots[slot_of[value]].padded = tensors.get(value, ABSENT), value in padded
            ending.discard(step.addend)
        else:
            new_slot(value)
        operands = (slot_of[each] for each in (value, step.a, step.b, step.addend))
        instructions.append(native.Instruction(_NUMBERS[step.operation], *operands, step.alpha, step.beta))
        if value in tensors:
            move("store", value)
        for each in ending:
            free[steps[each].width].append(slots[slot_of[each]].buffer)
    arrays = [(kind * len(items))(*items) for kind, items in ((native.Instruction, instructions), (native.Slot, slots))]
    listed = [number for items in arrays for number in (ctypes.addressof(items), len(items))]
    code = native.Program(*listed, len(inputs), len(outputs), most_rows)
    code.arrays = arrays  # must live as long
    return code
