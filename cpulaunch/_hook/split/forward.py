"""One split call. It changes nothing until every shard has kept to the proof."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..core import torch_internals
from ..core.notices import notices
from ..core.safety import is_training
from ..core.snapshot import Generators
from .backward import Graph, Source, joined, output_of
from .nested import Refusal, check_unchanged, flatten, rebuilt
from .proof import Proof, parts_of
from .shard import Shard, share_dropout_masks
from .state import State, check_side_effects
from .threads import Threads, check_openmp

_STREAMS = __name__.rsplit(".", 2)[0] + ".fast.streams"


class Splitter:
    def __init__(self, config: dict[str, Any]) -> None:
        self.forced: bool = config["forced"]
        self.thread_counts = [threads for _, threads in config["shards"]]
        self._threads = Threads(config["shards"])
        self._started = self._told = False

    def tell(self, name: str, reason: str) -> None:
        self._told = True
        notices.tell(f"--split: {name} runs whole, because {reason}")

    def tell_if_unused(self) -> None:
        if is_training() and not (self._started or self._told):
            notices.tell("--split: nothing was split, because no module with weights was called twice alike")

    def attempt(self, proof: Proof, state: State, call: Callable[..., Any], arguments: Any) -> tuple[Any, Proof]:
        """The whole batch's result, and the proof with what the shards have added to it."""
        if not self._started:
            check_openmp()
            self._started = True
            share_dropout_masks()
        parts, tensors = parts_of(proof.batch, self._threads.size), flatten(arguments)[1]
        modes = _modes_of_this_thread()

        def forward(index: int) -> tuple[Shard, Any, list[Any]]:
            shard = Shard(proof, parts)
            with modes(shard):
                own = rebuilt(arguments, tensors, shard.arguments(tensors))
                before = flatten(own)
                result, outputs = shard.run(lambda: call(*own))
            check_unchanged(own, before)
            return shard, result, outputs

        generators, signals = Generators(), self._threads.signals
        try:
            shards, results, outputs = zip(*self._threads.run(forward, len(parts)))
            check_side_effects(state, generators)
            if any(shard.proof.cuts != shards[0].proof.cuts for shard in shards):
                raise Refusal("its shards took different paths")
            given = {**shards[0].outside, **{ref.number: t for ref, t in zip(proof.trace.inputs, tensors)}}
            result = rebuilt(results[0], outputs[0], self._joined(shards, outputs, given))
        except (Refusal, Exception):
            # The recorded call wrote nothing. So after a signal, a write is its handler's, and must stay.
            state.changes(undo=self._threads.signals == signals)
            generators.restore()
            raise
        for write in shards[0].writes:
            write()
        return result, shards[0].proof

    def _joined(self, shards: Any, outputs: Any, given: dict[int, Any]) -> list[Any]:
        trace, cuts = shards[0].proof.trace, shards[0].proof.cuts
        pieces = {ref.number: each for ref, each in zip(trace.outputs, zip(*outputs))}
        values = {n: given[n] if n in given else joined(pieces[n], cuts.get(n), trace.strides[n]) for n in pieces}
        if trace.reached:
            reached, made = list(trace.reached.values()), list(trace.reached)
            used = sorted(given.keys() & set().union(*reached))
            if any(torch_internals.has_gradient_hooks(given[n]) for n in used if not all(n in r for r in reached)):
                raise Refusal("a hook on a gradient would be called even when its output is not used")
            sparse = shards[0].made_sparse
            sources = [Source(given[n], cuts.get(n), [shard.leaves[n] for shard in shards], n in sparse) for n in used]
            graph = Graph(self._threads, shards[0].parts, sources, [output_of(pieces[n], cuts.get(n)) for n in made])
            earlier = [[at for at, n in enumerate(made) if n in each] for each in reached]
            with torch.enable_grad():
                values.update(zip(made, graph.attach([values[n] for n in made], earlier)))
        return list(values.values())


def _modes_of_this_thread() -> Callable[[Shard], Any]:
    """torch keeps these for each thread."""
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casting, precision = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    streams = sys.modules.get(_STREAMS)

    def enter(shard: Shard) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(gradients))
        if casting:
            stack.enter_context(torch.autocast("cpu", precision, cache_enabled=False))
        if streams:  # --fast's dropout
            stack.enter_context(streams.seeded_by(lambda: shard.seed(streams.default_seed)))
        return stack

    return enter
