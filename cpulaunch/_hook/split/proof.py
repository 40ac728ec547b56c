"""Finds the batch dimension of each tensor in a trace, such that no operator mixes samples unnoticed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .nested import Refusal
from .rules import COMBINED, RESHAPES, index_items, is_template, labels_of
from .trace import Ref, Step, Trace


class Cut(NamedTuple):
    """Where the batch lies in a tensor. After a reshape, `dim` may be outer × batch × inner."""

    dim: int
    outer: int = 1


class Part(NamedTuple):
    """The samples of one shard."""

    start: int
    size: int
    batch: int

    def shape(self, whole: Sequence[int], cut: Cut | None) -> tuple[int, ...]:
        return tuple(n // self.batch * self.size if cut and dim == cut.dim else n for dim, n in enumerate(whole))

    def of(self, whole: Any, cut: Cut | None) -> Any:
        if cut is None:
            return whole
        samples = whole.unflatten(cut.dim, (cut.outer, self.batch, -1))
        return samples.narrow(cut.dim + 1, self.start, self.size).flatten(cut.dim, cut.dim + 2)


def parts_of(batch: int, shards: int) -> list[Part]:
    starts = [-(-batch * index // min(batch, shards)) for index in range(min(batch, shards) + 1)]
    return [Part(start, end - start, batch) for start, end in zip(starts, starts[1:])]


class Proof:
    """A tensor without a cut is the same in all shards."""

    def __init__(self, trace: Trace, batch: int, cuts: dict[int, Cut]) -> None:
        self.trace, self.batch, self.cuts = trace, batch, cuts

    def extended(self, ref: Ref, cut: Cut, mentions: Mentions | None = None) -> Proof:
        """With this tensor cut too, and all that must then be cut with it, before or after it in the trace."""
        mentions = mentions or Mentions(self.trace)
        cuts, pending, uncut = {**self.cuts, ref.number: cut}, [ref.number], []
        while pending:
            number = pending.pop()
            if number in self.trace.outside:
                raise Refusal("it pairs the samples with the rows of a buffer or weight")
            for step, mention in mentions.get(number, ()):
                for other, wanted in _cuts_with(step, mention, cuts[number], self.batch).items():
                    if wanted is None:
                        uncut.append((step, other))
                    elif other.number not in cuts:
                        cuts[other.number] = wanted
                        pending.append(other.number)
                    elif cuts[other.number] != wanted:
                        raise _mixes(step)
        for step, other in uncut:
            if other.number in cuts:
                raise _mixes(step)
        return Proof(self.trace, self.batch, cuts)


class Mentions(dict[int, list[tuple[Step, Ref]]]):
    def __init__(self, trace: Trace) -> None:
        for step in trace.steps:
            for ref in _refs(step):
                self.setdefault(ref.number, []).append((step, ref))


def prove(trace: Trace) -> Proof:
    """Tries each dimension of each argument, leading ones first. Sizes alone decide nothing, since they coincide."""
    for step in trace.steps:
        labels_of(step)
    mentions, refusal = Mentions(trace), None
    candidates = [(ref, dim) for ref in trace.inputs for dim in range(min(len(ref.shape), 2)) if ref.shape[dim] > 1]
    candidates.sort(key=lambda candidate: -math.prod(candidate[0].shape))
    for ref, dim in candidates:
        try:
            proof = Proof(trace, ref.shape[dim], {}).extended(ref, Cut(dim), mentions)
            _check_work(proof)
        except Refusal as reason:
            refusal = refusal or reason
            continue
        # An argument that never meets the first would be computed whole in each shard.
        for other, other_dim in candidates:
            if other.number not in proof.cuts and other.shape[other_dim] == proof.batch:
                try:
                    proof = proof.extended(other, Cut(other_dim), mentions)
                except Refusal:
                    continue
        return proof
    if all(ref.shape[:1] == (1,) for ref in trace.inputs if ref.shape):
        raise Refusal("its batch has one sample" if trace.inputs else "it takes no tensor")
    raise refusal or Refusal("no argument has a batch dimension")


def _check_work(proof: Proof) -> None:
    """An argument such as the labels can always be cut, and would leave all the work to each shard."""
    numbers = [{ref.number for ref in step.operands} for step in proof.trace.steps]
    if not any(mentioned & proof.cuts.keys() and mentioned & proof.trace.outside.keys() for mentioned in numbers):
        raise Refusal("its batch meets no weight")
    for step in proof.trace.steps:
        if step.name == "batch_norm" and step.deferred and step.args[0].number not in proof.cuts:
            raise Refusal("batch norm sees something other than the batch")


def _refs(step: Step) -> list[Ref]:
    return [ref for ref in (*step.operands, *step.results) if not is_template(step, ref)]


def _mixes(step: Step) -> Refusal:
    return Refusal(f"{'indexing' if step.name.endswith('etitem') else step.name} works across the samples of a batch")


def _cuts_with(step: Step, ref: Ref, cut: Cut, batch: int) -> dict[Ref, Cut | None]:
    """How all tensors of the step must be cut, if `ref` is cut like this."""
    if step.name in RESHAPES:
        if step.operands[0].dtype != step.result.dtype or len(_refs(step)) != 2:
            raise _mixes(step)
        before = math.prod(ref.shape[: cut.dim]) * cut.outer
        return {other: _after_reshape(step, other.shape, before, batch) for other in _refs(step)}
    labels = labels_of(step)
    label = labels[ref][cut.dim] if ref in labels else None
    if label is None:
        raise _mixes(step)
    cuts: dict[Ref, Cut | None] = dict.fromkeys(_refs(step))
    for other in cuts:
        if len(labels.get(other, other.shape)) != len(other.shape):
            raise _mixes(step)
        dim = labels[other].index(label) if label in labels.get(other, ()) else None
        if dim is not None and other.shape[dim] > 1:
            # The one mask of multi-head attention has a row for each head of each sample.
            if other.shape[dim] != ref.shape[cut.dim] and step.name != "multi_head_attention_forward":
                raise _mixes(step)
            if other.shape[dim] % (cut.outer * batch):
                raise _mixes(step)
            cuts[other] = Cut(dim, cut.outer)
    written = step.operands[:1] if step.name == "setitem" else step.results
    if step.name not in COMBINED and any(cuts[other] is None for other in written):
        raise _mixes(step)
    if cut.outer > 1 and (step.name == "arange" or (step.operands and picked_rows(step, cuts.get(step.operands[0])))):
        raise _mixes(step)
    return cuts


def _after_reshape(step: Step, shape: tuple[int, ...], before: int, batch: int) -> Cut:
    for dim, size in enumerate(shape):
        outer, rest = divmod(before, math.prod(shape[:dim]) or before + 1)
        if not rest and outer and size % (outer * batch) == 0:
            return Cut(dim, outer)
    raise _mixes(step)


def picked_rows(step: Step, cut: Cut | None) -> Ref | None:
    """The tensor of sample numbers in x[…], if one indexes the batch."""
    if cut and step.name in ("getitem", "setitem"):
        for item, dims in index_items(step):
            if cut.dim in dims and isinstance(item, Ref) and str(item.dtype).startswith("torch.int"):
                return item
    return None
