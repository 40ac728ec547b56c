"""Logs the script's progress for the runner of a trial, which times it, pauses it and ends it from outside.

Each process appends lines of JSON to a file of its own: a list is a mark of progress, and an object holds facts.
Config: `folder`, `measure` (auto, or one of KINDS), `warmup` (steps) and `repeatable` (see `samples`).
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import json
import os
import resource
import signal
import sys
import time
from typing import Any

from ..core import steps
from ..core.imports import after_import
from ..core.models import intercept_models
from ..core.patching import patch
from ..core.safety import repeat
from ..core.torch_internals import LoaderState
from ..defaults.contention import forget_contention
from . import samples

KINDS = ("batches", "backward", "steps")  # What may count as a step, the best last.
LOSSES_KEPT = 24
_MARK_SECONDS = 0.025  # Quicker steps share a mark, which keeps their cost small.
_CALLS_INSPECTED = 200
_LONGEST_CYCLE = 32


def leading_size(value: Any, depth: int = 0) -> int | None:
    """The first dimension of the first tensor in a batch of any shape."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return int(shape[0]) if shape else None
    if depth < 4 and hasattr(value, "keys") and callable(getattr(value, "values", None)):
        value = list(value.values())
    items = value[:16] if depth < 4 and isinstance(value, (list, tuple)) else ()
    return next(filter(None, (leading_size(item, depth + 1) for item in items)), None)


class ModelInputs:
    """Notes the model's layers and its batch size, from its calls before the first backward pass."""

    def __init__(self, folder: str) -> None:
        self.size = 0
        self.layers: set[str] = set()
        self._folder = folder
        self._model: int | None = None
        self._calls_left = _CALLS_INSPECTED
        self._undo: Any = None
        after_import("torch", self._watch)

    def _watch(self, _torch: object) -> None:
        self._undo = intercept_models("trial", self._inspect)

    def stop(self) -> None:
        if self._undo:
            self._undo, undo = None, self._undo
            undo()

    def _inspect(self, inner: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if self._calls_left == _CALLS_INSPECTED:  # From here on --fast may time its kernels, and must run alone.
            open(f"{self._folder}/computing", "w").close()
        self._note(module, (args, kwargs))
        self._calls_left -= 1
        if not self._calls_left:
            self.stop()
        return inner(module, *args, **kwargs)

    def _note(self, module: Any, inputs: Any) -> None:
        self.layers.update(type(layer).__name__ for layer in module.modules())
        # The model's last input counts: earlier ones may be dry runs.
        training = sys.modules["torch"].is_grad_enabled()
        if training and self._model in (None, id(module)) and (size := leading_size(inputs)):
            self._model, self.size = id(module), size


class Recorder:
    def __init__(self, config: dict[str, Any]) -> None:
        self._folder, self._warmup = config["folder"], config["warmup"]
        self._kinds = KINDS if config["measure"] == "auto" else (config["measure"],)
        self._inputs = ModelInputs(self._folder)
        self.reset()

    def reset(self) -> None:
        self._file: int | None = None
        self._kind = 0  # The best so far, as an index of `_kinds`.
        self._has_optimizer = False
        self._first_optimizer: int | None = None
        self._count = self._cycle_count = self._loaded = self._batches = 0
        self._waited = self._due = 0.0
        self._unwritten: tuple[object, ...] | None = None
        self._loader: dict[str, Any] | None = None
        self._loss: float | None = None
        self._losses: list[float] = []
        self._random_states: set[int] = set()

    def noting_optimizers(self, inner: Any) -> Any:
        def __init__(*args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            inner(*args, **kwargs)

        return __init__

    def after_batch(self, iterator: Any, batch: Any, waited: float) -> None:
        if self._kinds[self._kind] != "batches" and not sys.modules["torch"].is_grad_enabled():
            return  # Validation is not training.
        loader, found = LoaderState(iterator), leading_size(batch)
        asked = loader.batch_size if isinstance(loader.batch_size, int) else found or 1
        self._loaded += min(asked, found or asked)  # A collate function may put time or graph nodes first.
        self._batches += 1
        self._waited += waited
        if self._loader is None or not (steps.progress.steps or steps.progress.backwards):
            queued = loader.workers * (loader.prefetch or 2)
            self._loader = {"workers": loader.workers, "queued": queued, "iterable": loader.iterable}
        self._advance("batches")

    def before_backward(self, loss: Any) -> None:
        self._inputs.stop()
        if loss is not None and len(self._losses) < LOSSES_KEPT:
            self._loss = float(loss.detach())
        self._advance("backward")

    def after_step(self, optimizer: Any) -> None:
        # Optimizers take turns, as in a GAN, so marks come once a cycle of them. The first may also retire.
        if self._first_optimizer in (None, id(optimizer)) or self._count - self._cycle_count > _LONGEST_CYCLE:
            self._first_optimizer, self._cycle_count = id(optimizer), self._count
        self._advance("steps", ends_cycle=self._first_optimizer == id(optimizer))

    def _advance(self, kind: str, ends_cycle: bool = True) -> None:
        if kind != self._kinds[self._kind]:
            if kind not in self._kinds[self._kind :]:
                return
            self._kind, self._count, self._losses = self._kinds.index(kind), 0, []
            self._random_states = set()
        self._count += 1
        if self._count == 1:
            forget_contention()  # It came from the trials that started beside this one, which stop at their first step.
        if self._count <= LOSSES_KEPT:
            self._note_facts(kind)
        if ends_cycle:
            passes = steps.progress.backwards * self._inputs.size
            now = time.clock_gettime(time.CLOCK_MONOTONIC)  # The runner reads the same clock.
            self._unwritten = (now, self._count, self._loaded, passes, self._batches, self._waited)
            self._unwritten += (bool(steps.warming_up),)
            timed_a_kernel = "fast" in steps.warming_up
            steps.warming_up.discard("fast")  # Each step that times one adds it again.
            if now >= self._due or self._count in (1, self._warmup) or timed_a_kernel:
                self._due = now + _MARK_SECONDS
                self.write_mark()

    def _note_facts(self, kind: str) -> None:
        if self._loss is not None:
            self._losses.append(self._loss)
        if len(self._kinds) == 1 and self._count > 1:
            self._inputs.stop()
        # A pass over the data, or over a large batch in parts, must not be taken for the training's steps.
        certain = kind == self._kinds[-1] or (kind == "backward" and not self._has_optimizer)
        facts = {"kind": kind, "certain": certain, "losses": self._losses, "loader": self._loader}
        if "torch" in sys.modules and len(self._random_states) < 2:
            self._random_states.add(samples.random_state())
        facts["draws"] = len(self._random_states) > 1  # random numbers, between its first steps
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        self._write({**facts, "ranks": ranks, "layers": sorted(self._inputs.layers)})

    def write_mark(self) -> None:
        if self._unwritten:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            self._write((*self._unwritten, peak))
            self._unwritten = None

    def _write(self, line: object) -> None:
        if self._file is None:
            self._file = os.open(f"{self._folder}/out/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(self._file, json.dumps(line).encode() + b"\n")


def _end_with_runner(folder: str) -> None:
    """A trial whose runner was killed must not train on for weeks. The runner holds a lock for as long as it lives.

    This covers the processes that it has not seen yet, and so has never stopped.
    """

    def wait() -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(f"{folder}/lock", os.O_RDONLY), fcntl.LOCK_SH)
            os.killpg(0, signal.SIGKILL)

    repeat(wait)


def install(config: dict[str, Any]) -> Recorder | None:
    _end_with_runner(config["folder"])
    os.register_at_fork(after_in_child=lambda: _end_with_runner(config["folder"]))
    if config["repeatable"]:
        samples.install(config["folder"])
    if config["measure"] not in ("auto", *KINDS):
        return None
    recorder = Recorder(config)
    steps.on_step(recorder.after_step)
    steps.on_batch(recorder.after_batch)
    steps.on_backward(recorder.before_backward)
    if config["measure"] == "auto":
        patch("trial", "torch.optim.optimizer:Optimizer.__init__", recorder.noting_optimizers)
    atexit.register(recorder.write_mark)
    os.register_at_fork(after_in_child=recorder.reset)
    return recorder
