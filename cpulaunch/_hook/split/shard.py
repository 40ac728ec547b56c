"""Runs a model on one shard, and stops it at the first operator that the proof does not cover."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core import torch_internals
from ..core.patching import override_operator
from . import collectives
from .nested import Refusal, flatten, mapped
from .proof import Cut, Part, Proof, picked_rows
from .rules import COMBINED, RANDOM, RECURRENT, SIZED
from .threads import Stopped, this
from .trace import QUERIES, Mode, Numbers, Ref, Step, check_autograd, name_of, running, storage

_SEED_STEP = 0x9E3779B97F4A7C15
_DIVISIONS = ("div", "truediv", "divide", "true_divide")


def share_dropout_masks() -> None:
    """Shards that drew from torch's one generator would do so in no fixed order."""
    operator = torch.ops.aten.bernoulli_.float

    def bernoulli(keys: Any, mask: Any, p: float = 0.5, **options: Any) -> Any:
        fill = partial(operator.redispatch, torch_internals.after_backend_select(keys), **options)
        shard = running.mode
        if isinstance(shard, Shard):
            return collectives.draw_mask(shard.step, mask, p, shard.part, shard.mask_cut(), fill)
        return fill(mask, p)

    override_operator("split", "aten::bernoulli_.float", "BackendSelect", bernoulli, with_keyset=True)


class Shard(Mode):
    """Compares each operator, before it runs, with that of the whole call.

    So a branch on the data, a changed flag or a use of the batch's size ends the attempt, and nothing is lost.
    """

    def __init__(self, proof: Proof, parts: list[Part]) -> None:
        super().__init__()
        self.proof, self.parts, self.part = proof, parts, parts[this.index]
        self.outside: dict[int, Any] = {}
        self.leaves: dict[int, Any] = {}  # stand in for arguments and weights, so that the shard has its own graph
        self.made_sparse: set[int] = set()  # weights whose gradient must be dense again
        self.writes: list[Callable[[], object]] = []
        self._numbers, self._group, self._index = Numbers(), this.group, this.index
        self._steps = iter(proof.trace.steps)
        self.step: Step
        self._shares = torch.tensor([part.size / part.batch for part in parts], dtype=torch.float64)

    def arguments(self, tensors: list[Any]) -> list[Any]:
        own = []
        for ref, tensor in zip(self.proof.trace.inputs, tensors):
            piece = self.part.of(tensor.detach(), self.proof.cuts.get(ref.number))
            own.append(self._leaf(ref, piece.contiguous() if tensor.is_contiguous() else piece))
        return own

    def run(self, call: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """The result, and its tensors."""
        result = super().run(call)
        structure, tensors = flatten(result)
        if next(self._steps, None) or structure != self.proof.trace.structure:
            raise Refusal("what it returns depends on the batch's size or data")
        for ref, tensor in zip(self.proof.trace.outputs, tensors):
            self._operand(ref, tensor)
        return result, tensors

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)[0]
        if name in QUERIES:
            answer = function(*args, **kwargs or {})
            # Counts of elements are compared with sums, and those are the whole batch's.
            whole = name == "numel" and self._numbers.get(args[0]) in self.proof.cuts
            return answer // self.part.size * self.part.batch if whole else answer
        self._group.in_torch[self._index] = True
        try:
            if self._group.error:
                raise Stopped
            return self._follow(function, args, kwargs or {})
        except BaseException as error:
            self._group.fail(error)  # even if the model catches it
            raise
        finally:
            self._group.in_torch[self._index] = False

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        step = next(self._steps, None)
        if step is None or function != step.function:
            raise Refusal("which operators it runs depends on the batch's size or data")
        self.step = step
        check_autograd()
        refs, operands = iter(step.operands), []

        def mention(tensor: Any) -> Ref:
            ref = next(refs, None)
            if ref is None:
                raise self._differs()
            operands.append(self._operand(ref, tensor))
            return ref

        pattern = mapped((args, kwargs), mention)
        if pattern != (step.args, step.kwargs):
            args = self._with_other_sizes(pattern, args)
        cuts = self.proof.cuts
        if step.operands and (rows := picked_rows(step, cuts.get(step.operands[0].number))):
            at = step.operands.index(rows)
            operands[at] = self._own_rows(operands[at])
        replacements = iter(operands)
        args, kwargs = mapped((args, kwargs), lambda _: next(replacements))
        result = self._compute(step, args, kwargs)
        self._check_result(step, operands, result)
        return result

    def _differs(self) -> Refusal:
        return Refusal(f"what it gives to {self.step.name} depends on the batch's size or data")

    def _leaf(self, ref: Ref, tensor: Any) -> Any:
        if ref.requires_grad:
            self.leaves[ref.number] = tensor.requires_grad_()
        self._numbers.note(tensor, ref.number)
        return tensor

    def _operand(self, ref: Ref, tensor: Any) -> Any:
        number = self._numbers.get(tensor)
        if number is None and ref.number in self.proof.trace.outside and ref.number not in self.outside:
            if tensor is not self.proof.trace.outside[ref.number]():
                raise Refusal("it picks a weight by the batch's size, or makes a tensor out of torch's sight")
            if (tensor.shape, tensor.dtype, tensor.requires_grad) != (ref.shape, ref.dtype, ref.requires_grad):
                raise Refusal("a weight or buffer keeps changing its shape or type")
            self.outside[ref.number] = tensor
            self._numbers.note(tensor, ref.number)
            if ref.requires_grad:
                self._leaf(ref, tensor.detach())
        elif number != ref.number:
            raise Refusal("which tensors it uses depends on the batch's size or data")
        return self.leaves.get(ref.number, tensor)

    def _with_other_sizes(self, pattern: Any, args: Any) -> Any:
        """Sizes may differ from the whole call's, since the result's shape is checked."""
        step = self.step
        if step.name in SIZED and _without_sizes(step.name, *pattern) == _without_sizes(
            step.name, step.args, step.kwargs
        ):
            return args
        if (
            step.name in _DIVISIONS
            and len(args) == 2
            and ((pattern[0][0], step.args[1]), pattern[1]) == (step.args, step.kwargs)
        ):
            own, whole = args[1], step.args[1]  # as in loss / len(x)
            numbers = {type(own), type(whole)} <= {int, float}
            if numbers and own % self.part.size == 0 and own // self.part.size * self.part.batch == whole:
                return args[0], whole
        raise self._differs()

    def _own_rows(self, rows: Any) -> Any:
        per_sample = max(rows.shape) // self.part.size
        rows = rows - self.part.start * per_sample
        if rows.min() < 0 or rows.max() >= self.part.size * per_sample:
            raise Refusal("indexing works across the samples of a batch")
        return rows

    def _compute(self, step: Step, args: Any, kwargs: dict[str, Any]) -> Any:
        cuts = self.proof.cuts
        if step.deferred and step.name == "batch_norm":
            result, update = collectives.batch_norm(step, args, kwargs, self._shares)
            self.writes.append(update)
            return result
        if step.deferred:
            self.writes.append(partial(step.function, *args, **kwargs))
            return args[0]
        if step.name in RANDOM:
            if not step.operands:
                self._learn(step.result, torch.empty(*args or [kwargs["size"]]))
            return collectives.draw(step, args, kwargs, self.part, self.proof.cuts.get(step.result.number))
        reduces = step.name in COMBINED and not (step.results and step.results[0].number in cuts)
        if reduces and any(ref.number in cuts for ref in step.operands):
            return collectives.reduce(step, args, kwargs, self.part)
        if step.name == "embedding" and not kwargs["sparse"] and _is_large_table(step, self.proof):
            kwargs = {**kwargs, "sparse": True}  # saves each shard from clearing and adding a whole table
            self.made_sparse.add(step.args[1].number)
        result = step.function(*args, **kwargs)
        if step.name == "arange":
            self._learn(step.result, result)
            if step.result.number in self.proof.cuts:
                result += self.part.start * len(result) // self.part.size
        return result

    def _check_result(self, step: Step, operands: list[Any], result: Any) -> None:
        refs = iter(step.results)

        def mention(tensor: Any) -> Ref:
            ref = next(refs, None)
            if ref is None or (tensor.dtype, tensor.requires_grad) != (ref.dtype, ref.requires_grad):
                raise self._differs()
            self._learn(ref, tensor)
            self._numbers.note(tensor, ref.number)
            return ref

        if mapped(result, mention) != step.result:
            raise Refusal("it branches on the data, and too often another way")
        if step.view is not None and step.view != (storage(result) == storage(operands[0])):
            raise Refusal(f"whether {step.name} copies depends on the batch's size")

    def _learn(self, ref: Ref, tensor: Any) -> None:
        """Checks a result's shape. A tensor made from the batch's size, which no argument meets, is cut from now."""
        if tensor.shape == self.part.shape(ref.shape, self.proof.cuts.get(ref.number)):
            return
        if ref.number not in self.proof.cuts:
            for dim, size in enumerate(ref.shape):
                if size % self.part.batch == 0 and tensor.shape == self.part.shape(ref.shape, Cut(dim)):
                    proof = self.proof.extended(ref, Cut(dim))
                    fresh = all(ref.number != operand.number for operand in self.step.operands)
                    if fresh and min(proof.cuts.keys() - self.proof.cuts.keys()) == ref.number:
                        self.proof = proof
                        return
        raise self._differs()

    def seed(self, draw: Callable[[], int]) -> int:
        """One is drawn, as in a whole call. Shards derive their own from it, unless all compute the same tensor."""
        own = self._index * _SEED_STEP if self.mask_cut() else 0
        return int(self._group.once("seed", draw) + own) % 2**63

    def mask_cut(self) -> Cut | None:
        """Where the batch lies in a dropout mask of the operator that is running."""
        step = self.step
        cut = self.proof.cuts.get(step.results[0].number)
        if cut and (step.name in RECURRENT or step.name == "multi_head_attention_forward"):
            return cut._replace(dim=int(step.name in RECURRENT))
        return cut


def _is_large_table(step: Step, proof: Proof) -> bool:
    table = step.args[1]
    return table.number in proof.trace.outside and math.prod(table.shape) > 2 * math.prod(step.result.shape)


def _without_sizes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    options = {key: value for key, value in kwargs.items() if key not in ("size", "shape")}
    if name == "arange":
        return args[:-1], options
    return [
        arg
        for arg in args
        if not isinstance(arg, (tuple, list)) and (name.endswith("full") or not isinstance(arg, int))
    ], options
