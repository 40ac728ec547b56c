"""One split call. It changes nothing until every shard has kept to the proof."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_internals
from ..memory import Allocator
from .gradients import Graph, Source, joined, output_of
from .nested import Whole, check_unchanged, flatten, rebuilt
from .proof import Proof, parts_of
from .shard import Shard, share_dropout_masks
from .state import Generators, State, check_side_effects
from .team import Team, meeting

_STREAMS = __name__.rsplit(".", 2)[0] + ".kernels.streams"
_SEED_STEP = 0x9E3779B97F4A7C15


class Splitter:
    def __init__(self, config: dict[str, Any]) -> None:
        self.forced: bool = config["forced"]
        self._shards = config["shards"]
        self._team: Team | None = None
        # Each thread has a heap of its own, and would keep a step's worth of freed activations in it.
        self.trim = Allocator(config["allocator"], []).trim

    def attempt(self, proof: Proof, state: State, call: Callable[..., Any], arguments: Any) -> tuple[Any, Proof]:
        """The whole batch's result, and the proof with what the shards have added to it."""
        if self._team is None:
            self._team = Team(self._shards)
            share_dropout_masks()
        parts, tensors = parts_of(proof.batch, self._team.size), flatten(arguments)[1]
        modes = _modes_of_this_thread()

        def forward(index: int) -> tuple[Shard, Any, list[Any]]:
            with modes(index):
                shard = Shard(proof, parts)
                own = rebuilt(arguments, tensors, shard.arguments(tensors))
                before = flatten(own)
                result, outputs = shard.run(lambda: call(*own))
            check_unchanged(own, before)
            return shard, result, outputs

        generators = Generators()
        try:
            shards, results, outputs = zip(*self._team.run(forward, len(parts)))
            check_side_effects(state, generators)
            _check_agreement(shards)
            given = {**shards[0].outside, **{ref.number: t for ref, t in zip(proof.trace.inputs, tensors)}}
            result = rebuilt(results[0], outputs[0], self._joined(shards, outputs, given))
        except (Whole, Exception):
            state.changes(undo=True)
            generators.restore()
            raise
        for write in shards[0].writes:
            write()
        return result, shards[0].proof

    def _joined(self, shards: Any, outputs: Any, given: dict[int, Any]) -> list[Any]:
        trace, cuts = shards[0].proof.trace, shards[0].proof.cuts
        pieces = {ref.number: each for ref, each in zip(trace.outputs, zip(*outputs))}
        values = {n: given[n] if n in given else joined(each, cuts.get(n)) for n, each in pieces.items()}
        if trace.reached:
            reached, made = list(trace.reached.values()), list(trace.reached)
            used = sorted(given.keys() & set().union(*reached))
            if any(torch_internals.has_gradient_hooks(given[n]) for n in used if not all(n in r for r in reached)):
                raise Whole("a hook on a gradient would be called even when its output is not used")
            sources = [Source(given[n], cuts.get(n), [shard.leaves[n] for shard in shards]) for n in used]
            assert self._team
            graph = Graph(self._team, shards[0].parts, sources, [output_of(pieces[n], cuts.get(n)) for n in made])
            earlier = [[at for at, n in enumerate(made) if n in each] for each in reached]
            with torch.enable_grad():
                values.update(zip(made, graph.attach([values[n] for n in made], earlier)))
        return list(values.values())


def _check_agreement(shards: Any) -> None:
    first = shards[0]
    for shard in shards[1:]:
        if shard.proof.cuts != first.proof.cuts:
            raise Whole("its shards took different paths")
        # Anything else that we did not see made may have been made from a part of the batch.
        if not all(map(operator.is_, shard.outside.values(), first.outside.values())):
            raise Whole("it makes a tensor out of torch's sight, as NumPy, TorchScript or an extension do")


def _modes_of_this_thread() -> Callable[[int], Any]:
    """torch keeps these for each thread."""
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casting, precision = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    streams = sys.modules.get(_STREAMS)

    def enter(index: int) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(gradients))
        if casting:
            stack.enter_context(torch.autocast("cpu", precision, cache_enabled=False))
        if streams:  # --fast's dropout: one seed is drawn, as in a whole call, and each shard derives its own
            draw = streams.default_seed
            stack.enter_context(streams.seeded_by(lambda: (meeting().once("seed", draw) + index * _SEED_STEP) % 2**63))
        return stack

    return enter
