"""Where a training is in its epoch, so that the next job gets the same batches and the same random numbers.

The frameworks' own resumption does not: Lightning begins the epoch's data anew, and the Trainer restores the
generators only after a collator has drawn from them.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from ..core import torch_internals as internals
from ..core.patching import patch
from ..core.snapshot import Generators

# Workers draw from streams of their own, which only loading the batches again can bring back to where they were.
REPLAY_SECONDS = 60
_START = -1


class Position:
    def __init__(self) -> None:
        self.batches = 0
        # The generators' states at the start, and before the first and the latest fetch, by the batches until then.
        self._states: dict[int, dict[str, Any]] = {}
        self._own: list[Any] = []

    def begin_epoch(self, loaders: Iterable[Any] = ()) -> None:
        self.batches, self._states = 0, {_START: vars(Generators())}
        self._own = [generator.get_state() for generator in _generators_of(loaders)]

    def before_fetch(self, count: int) -> None:
        """The latest matters to a loader that reads one batch ahead."""
        self._states = {at: state for at, state in self._states.items() if at <= 0}
        self._states[self.batches] = vars(Generators())
        self.batches += count

    def rewind(self, loaders: Iterable[Any] = ()) -> None:
        """Call it before the epoch's iterator is made."""
        restore_generators(self._states[_START])
        for generator, state in zip(_generators_of(loaders), self._own):
            generator.set_state(state)

    def replay(self, batches: Iterator[Any]) -> None:
        """Takes from a new iterator what the earlier job had taken."""
        deadline, latest = time.monotonic() + REPLAY_SECONDS, max(self._states)
        given: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

        def skipping(inner: Any) -> Any:
            def __next__(iterator: Any) -> Any:
                loader = internals.LoaderState(iterator)
                needed = loader.iterable or (loader.workers and time.monotonic() < deadline)
                queued = loader.workers * loader.prefetch
                if needed or iterator not in given or at + queued >= latest or not internals.skip_batch(iterator):
                    given[iterator] = inner(iterator)
                return given[iterator]

            return __next__

        with contextlib.ExitStack() as stack:
            stack.callback(patch("walltime", internals.NEXT_BATCH, skipping))
            for at in range(self.batches):
                if at in self._states:
                    restore_generators(self._states[at])
                next(batches, None)


def restore_generators(state: dict[str, Any]) -> None:
    generators = Generators()
    vars(generators).update(state)
    generators.restore()


def _generators_of(loaders: Iterable[Any]) -> list[Any]:
    owners = (owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None)))
    return [each for each in (getattr(owner, "generator", None) for owner in owners) if hasattr(each, "set_state")]
