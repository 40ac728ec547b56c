"""For `tune`: makes a script's trials draw alike, and logs what its first batches hold, so that they can be compared.

The process that makes a batch appends a line of JSON to the file `samples`: a key for its indices, whether a worker
of an earlier epoch made it, and its summary.
"""

from __future__ import annotations

import json
import os
import random
import sys
import zlib
from collections.abc import Mapping
from typing import Any

from ..core.imports import after_import
from ..core.patching import patch
from ..core.safety import guarded
from ..core.torch_internals import FETCH_BY_INDEX

_FIRST_BATCHES = 8  # of each epoch, in each process
_MOST_BYTES = 1 << 15
_MOST_ITEMS, _MOST_NUMBERS = 4096, 1 << 15


def summary(batch: Any) -> list[float]:
    """A checksum of all but its floats; and as those may round differently, their weighted sum and their norm."""
    torch, pending, checksum, total, squares = sys.modules["torch"], [batch], 0, 0.0, 0.0
    for count, item in enumerate(pending):
        if type(item).__module__ == "numpy" and item.dtype.kind in "biuf":
            item = torch.tensor(item.astype("d").copy() if item.ndim else float(item))
        if isinstance(item, torch.Tensor) and item.layout == torch.strided and not item.is_nested:
            values = item.detach().flatten()[:: item.numel() // _MOST_NUMBERS | 1]
            values = (values.real if values.is_complex() else values).double().nan_to_num(0, 0, 0)
            total += float((values * torch.arange(count, count + len(values)).double().square().cos()).sum())
            squares += float(values.square().sum())
            item = item.shape, item.is_floating_point() or float(values.sum())
        elif isinstance(item, (list, tuple, Mapping)) or hasattr(item, "__dict__"):
            inside = item if isinstance(item, (list, tuple, Mapping)) else vars(item)
            pending += list(inside.values() if isinstance(inside, Mapping) else inside)[: _MOST_ITEMS - len(pending)]
            item = item.tobytes() if type(item).__module__.startswith("PIL.") and hasattr(item, "tobytes") else None
        if isinstance(item, (str, bytes, int, float, tuple)):
            checksum = zlib.crc32(item if isinstance(item, bytes) else ascii(item).encode(), checksum)
    return [checksum, total, squares**0.5]


def _generators() -> list[tuple[Any, Any, Any]]:
    """How to seed, read and set each global one."""
    ours, numpy = sys.modules["torch"].default_generator, getattr(sys.modules.get("numpy"), "random", None)
    found = [(ours.manual_seed, ours.get_state, ours.set_state), (random.seed, random.getstate, random.setstate)]
    return found + ([(numpy.seed, numpy.get_state, numpy.set_state)] if numpy else [])


def random_state() -> int:
    tensor, python, *numpy = (read() for _, read, _ in _generators())
    return hash((tuple(tensor.tolist()), python[1], *((state[1].tobytes(), state[2]) for state in numpy)))


class _Log:
    def __init__(self, path: str) -> None:
        self._path, self._full = path, False
        self._epochs: dict[int, int] = {}  # by process
        self._drawing: set[int] = set()  # the datasets that draw random numbers
        self._note = guarded(self._write, "the check of samples")

    def fetching(self, inner: Any) -> Any:
        def fetch(fetcher: Any, indices: Any) -> Any:
            count, draws = vars(fetcher).get("_fetched", 0), id(fetcher.dataset) in self._drawing
            logged = count < _FIRST_BATCHES and not self._full
            if not (logged or draws):
                return inner(fetcher, indices)
            # An augmentation then depends on the indices alone, not on who loads them, and the model draws as ever.
            key = zlib.crc32(ascii((type(fetcher.dataset).__name__, indices)).encode())
            states = [(restore, read(), seed(key)) for seed, read, restore in _generators()]
            before = draws or random_state()
            try:
                batch = inner(fetcher, indices)
                fetcher._fetched = count + 1
                if not draws and random_state() != before:
                    self._drawing.add(id(fetcher.dataset))
            finally:
                for restore, state, _ in states:
                    restore(state)
            self._epochs[os.getpid()] = self._epochs.get(os.getpid(), 0) + (count == 0)
            if logged:
                self._note(key, batch)
            return batch

        return fetch

    def _write(self, key: int, batch: Any) -> None:
        kept = self._epochs[os.getpid()] > 1 and sys.modules["torch"].utils.data.get_worker_info() is not None
        with open(self._path, "a") as file:
            self._full = file.tell() > _MOST_BYTES
            file.write("" if self._full else json.dumps([key, kept, *summary(batch)]) + "\n")


def install(folder: str) -> None:
    """A script that sets no seed gets one, which is as good a draw as any other."""
    seed = 1 << 50 | int(os.environ.get("RANK") or 0)  # as large as those that torch draws
    random.seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed % (1 << 32)))
    after_import("torch", lambda torch: torch.default_generator.manual_seed(seed))
    patch("trial", FETCH_BY_INDEX, _Log(f"{folder}/samples").fetching)
