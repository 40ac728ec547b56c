"""Where our operators' random numbers start.

Each call takes one seed from torch's default generator, and derives all its draws from the seed and their position.
So they repeat whenever that generator's state does, and do not depend on which thread computes them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_thread = threading.local()


def default_seed() -> int:
    """63 random bits from torch's default generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def next_seed() -> int:
    return getattr(_thread, "seeds", default_seed)()


def is_own() -> bool:
    """Whether this thread is inside `seeded_by`."""
    return getattr(_thread, "seeds", default_seed) is not default_seed


@contextmanager
def seeded_by(seeds: Callable[[], int]) -> Iterator[None]:
    """Within this block, this thread's operators call `seeds` for up to 64 bits, once in each forward pass."""
    earlier, _thread.seeds = getattr(_thread, "seeds", default_seed), seeds
    try:
        yield
    finally:
        _thread.seeds = earlier
