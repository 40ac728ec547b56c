"""Joins the shards' results, and runs their backward passes as one node of the script's graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from ..core import torch_internals
from .proof import Cut, Part
from .threads import Threads, this

_run_backward = torch_internals.resolve(torch_internals.RUN_BACKWARD)  # what counts backward passes must not see ours
_keeps_graph = torch_internals.resolve(torch_internals.BACKWARD_KEEPS_GRAPH)
_this_backward = torch_internals.resolve(torch_internals.CURRENT_BACKWARD)
_will_run = torch_internals.resolve(torch_internals.WILL_RUN_NODE)


class Source(NamedTuple):
    """An argument or weight, and the leaf that stands for it in each shard."""

    whole: Any
    cut: Cut | None
    ends: Sequence[Any]
    made_sparse: bool = False  # its gradient is sparse only in the shards


class Output(NamedTuple):
    cut: Cut | None
    ends: list[Any]  # edges, which keep no values alive
    share: float  # of its gradient, for each shard: one that all have computed alike must count once
    made_sparse: bool = False


def joined(pieces: Sequence[Any], cut: Cut | None, strides: tuple[int, ...] | None = None) -> Any:
    if cut is None:
        return pieces[0].detach()
    with torch.no_grad():
        rows = [piece.unflatten(cut.dim, (cut.outer, -1)) for piece in pieces]
        shape = list(pieces[0].shape)
        shape[cut.dim] = sum(piece.shape[cut.dim] for piece in pieces)
        whole = pieces[0].new_empty_strided(shape, strides) if strides else pieces[0].new_empty(shape)
        places = whole.unflatten(cut.dim, (cut.outer, -1)).split([row.shape[cut.dim + 1] for row in rows], cut.dim + 1)
        for place, row in zip(places, rows):
            place.copy_(row)
    return whole


def output_of(pieces: Sequence[Any], cut: Cut | None, summed: bool = False) -> Output:
    return Output(cut, [get_gradient_edge(piece) for piece in pieces], 1 if cut or summed else 1 / len(pieces))


class Graph:
    """The shards' own graphs, from `sources` to `outputs`."""

    def __init__(self, threads: Threads, parts: list[Part], sources: list[Source], outputs: list[Output]) -> None:
        self.threads, self.parts, self.sources, self.outputs = threads, parts, sources, outputs
        self.keep = False
        self.barred_in: int | None = None  # the backward pass in which the inner outputs got all their gradient
        self._inner: dict[int, tuple[Any, Any]] = {}  # outputs that others were computed from, and their hooks

    def attach(self, values: list[Any], earlier: list[list[int]]) -> list[Any]:
        """`values` with gradients. `earlier` gives for each those of them that it was computed from."""
        values = list(_Shards.apply(self, values, *(source.whole for source in self.sources)))
        for at in sorted(range(len(values)), key=lambda at: len(earlier[at])):
            if earlier[at]:
                probe = torch.zeros((), requires_grad=True)
                values[at] = _Derived.apply(self, at, earlier[at], probe, *(values[i] for i in (at, *earlier[at])))
        for at in {at for others in earlier for at in others}:
            with values[at].register_hook(id) as handle:
                self._inner[at] = weakref.ref(values[at]), handle.hooks_dict_ref()
        return values

    def is_watched(self) -> bool:
        """Whether the script wants the gradient of an output like the logits, on its way from one like the loss."""
        return any(hooks or getattr(tensor(), "retains_grad", False) for tensor, hooks in self._inner.values())

    def pull(self, gradients: dict[int, Any], targets: list[Any], keep: bool, barred: bool) -> list[Any]:
        """The gradients of `targets`. If `barred`, only what `gradients` holds passes through the inner outputs."""
        create = torch.is_grad_enabled()
        self.keep |= create  # the derivatives' graph leads through this one
        given = {at: gradient.to_dense() for at, gradient in gradients.items() if gradient is not None}
        accumulate = not create and all(
            isinstance(t, Source) for t in targets
        )  # which gives tensors that we may add to

        def backward(index: int) -> tuple[list[Any], list[Any]]:
            leaves, roots, hooks, this.group.in_torch[index] = [], {}, [], True
            with torch.set_grad_enabled(create):
                for at, gradient in given.items():
                    cut, _, share, _ = self.outputs[at]
                    piece = self.parts[index].of(gradient.detach(), cut)
                    leaves.append(piece.requires_grad_(create and gradient.requires_grad))
                    roots[at] = piece if share == 1 else piece * share
            for at in self._inner if barred else ():
                hooks.append(_replace_gradient(self.outputs[at].ends[index], roots.get(at)))
            edges, wanted = tuple(self.outputs[at].ends[index] for at in roots), tuple(t.ends[index] for t in targets)
            try:
                found = _run_backward(
                    edges,
                    tuple(roots.values()),
                    keep or self.keep,
                    create,
                    wanted,
                    allow_unreachable=True,
                    accumulate_grad=accumulate,
                )
            finally:
                for hook in hooks:
                    hook.remove()
            if accumulate:
                found = [leaf.grad for leaf in wanted]
                for leaf in wanted:
                    leaf.grad = None
            if create:
                found = [g.to_dense() if g is not None and t.made_sparse else g for g, t in zip(found, targets)]
            return leaves, list(found)

        if not (given and targets):
            return [None] * len(targets)
        leaves, found = zip(*self.threads.run(backward, len(self.parts)))
        pieces = [list(each) for each in zip(*found)]
        totals = [_total(each, target, accumulate) for each, target in zip(pieces, targets)]
        again = [at for at, each in enumerate(pieces) if create and each[0] is not None and each[0].requires_grad]
        if again:
            cuts = (self.outputs[at].cut for at in given)
            more = [Source(*each) for each in zip(given.values(), cuts, zip(*leaves)) if each[0].requires_grad]
            outputs = [output_of(pieces[at], targets[at].cut, summed=True) for at in again]
            second = Graph(self.threads, self.parts, self.sources + more, outputs)
            second.keep = True
            for at, total in zip(again, second.attach([totals[at] for at in again], [[] for _ in again])):
                totals[at] = total
        return totals


def _total(pieces: list[Any], target: Source | Output, in_place: bool) -> Any:
    if pieces[0] is None or target.cut:
        return None if pieces[0] is None else joined(pieces, target.cut)
    total = pieces[0].detach()
    if target.made_sparse and total.is_sparse:
        total = torch.zeros(total.shape, dtype=total.dtype).add_(total)
    for piece in pieces[1:]:
        total = total.add_(piece) if in_place else total + piece.detach()
    return total


def _replace_gradient(edge: Any, gradient: Any) -> Any:
    def replace(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        at = edge.output_nr
        old = gradients[at]
        new = gradient if gradient is not None or old is None else torch.zeros_like(old)
        return (*gradients[:at], new, *gradients[at + 1 :])

    return edge.node.register_prehook(replace)


def _is_wanted(node: Any) -> bool:
    try:
        return bool(_will_run(node))
    except RuntimeError:  # for a leaf whose gradient autograd.grad returns
        return True


class _Shards(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, graph: Graph, values: list[Any], *sources: Any) -> Any:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        graph, keep = ctx.graph, _keeps_graph()
        if not graph.outputs:
            raise RuntimeError("Trying to backward through the graph a second time; specify retain_graph=True")
        # After backward(inputs=…), the other weights may have been stepped, and their part of the graph must not run.
        wanted = [at for at, (node, _) in enumerate(ctx.next_functions) if _is_wanted(node)]
        targets, barred = [graph.sources[at] for at in wanted], graph.barred_in == _this_backward()
        found = dict(zip(wanted, graph.pull(dict(enumerate(gradients)), targets, keep, barred)))
        totals = [found.get(at) for at in range(len(graph.sources))]
        if not (keep or graph.keep) and len(wanted) == len(totals) and all(each is not None for each in gradients):
            graph.sources, graph.outputs = [], []  # a script may keep its losses, and with them this node
        return None, None, *totals


class _Derived(torch.autograd.Function):  # type: ignore[misc]
    """Makes an output depend on those that it was computed from. That costs a pass, so only if it could show."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, at: int, earlier: list[int], probe: Any, value: Any, *others: Any) -> Any:
        ctx.graph, ctx.at, ctx.earlier = graph, at, earlier
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        graph, found = ctx.graph, [None] * len(ctx.earlier)
        # The probe is left out when only some gradients are asked for, as by autograd.grad(loss, logits).
        if graph.outputs and (graph.is_watched() or not _will_run(ctx.next_functions[0][0])):
            graph.barred_in = _this_backward()
            found = graph.pull({ctx.at: gradient}, [graph.outputs[at] for at in ctx.earlier], keep=True, barred=True)
        return None, None, None, None, gradient, *found
