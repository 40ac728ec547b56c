"""Decides for each call of one model whether it is recorded, split or left alone."""

from __future__ import annotations

import atexit
import gc
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core import torch_internals
from ..core.models import Call, is_real_call, record_of
from ..core.snapshot import Generators
from ..core.steps import on_backward
from ..defaults import memory
from ..telemetry import count_model_call
from .forward import Splitter
from .nested import Refusal, check_unchanged, explain, flatten
from .proof import Proof, prove
from .state import State, check_side_effects
from .timing import Timing
from .trace import Recorder, check_autograd, check_layer, check_tensor, running, settings

_MAX_OPERATORS = 100_000  # in all proofs that are kept, about 100 MB
_TELL_AFTER, _PAUSE_AFTER, _MAX_PAUSE = 5, 64, 256  # calls in a row that were not split
_MAX_FAILURES = 3


def handlers(config: dict[str, Any]) -> tuple[Call, Call]:
    """For the calls of models, and for those of their layers."""
    splitter, pid = Splitter(config), os.getpid()
    models: dict[int, Model] = {}

    def call_layer(inner: Call, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return inner(module, *args, **kwargs) if running.mode is None else check_layer(inner, module, args, kwargs)

    def call_model(inner: Call, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = type(module).__name__
        if running.mode is None and os.getpid() == pid and is_real_call():
            if threading.get_ident() == threading.main_thread().ident:
                return record_of(module, models, partial(Model, name, splitter)).call(inner, module, args, kwargs)
            splitter.tell(name, "it is called outside the main thread")
        return call_layer(inner, module, args, kwargs)

    def forget_states(phase: str, info: dict[str, int]) -> None:
        """A State may lead back to its model, which could then never be freed. It is quickly made again."""
        if phase == "start" and info["generation"] == 2:
            for model in list(models.values()):
                model.state = None

    atexit.register(splitter.tell_if_unused)
    gc.callbacks.append(forget_states)
    if not config["forced"]:
        on_backward(lambda loss: None)  # so that backward passes are counted
    return call_model, call_layer


class _Signature:
    """What is known of the calls with one set of shapes and flags."""

    def __init__(self) -> None:
        self.proof: Proof | None = None
        self.refused = False
        self.failures = 0.0


class Model:
    def __init__(self, name: str, splitter: Splitter) -> None:
        self._name, self._splitter = name, splitter
        self.state: State | None = None
        self._names: set[str] = set()
        self._signatures: dict[object, _Signature] = {}
        self._weights = 0
        self._timing = Timing(name, lambda: (name, self._weights, splitter.thread_counts))
        self._misses = {False: 0, True: 0}  # without and with gradients
        self._told = False
        self._writes = self._switches = 0

    def call(self, inner: Call, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._timing.before_call()
        try:
            run = self._choose(inner, module, (args, kwargs))
        except (Refusal, Exception) as reason:
            self._tell(explain(reason, "it cannot be examined"))
            run = None
        if run:
            return run()
        self._count_whole()
        return inner(module, *args, **kwargs)

    def _choose(self, inner: Call, module: Any, arguments: Any) -> Callable[[], Any] | None:
        """None for a plain call. What is quick to rule out comes first, so that such calls cost next to nothing."""
        training = torch.is_grad_enabled()
        given = [*arguments[0], *arguments[1].values()]
        size = sum(value.numel() for value in given if isinstance(value, torch.Tensor))
        size = size or sum(tensor.numel() for tensor in flatten(arguments)[1]) or 1
        kind = training, size.bit_length()
        if self._timing.verdicts.get(kind) is False or not self._worth_checking(training):
            return None
        if torch.is_anomaly_enabled() or torch_internals.is_observed():
            raise Refusal("a transform, mode, profiler or global hook of torch's is active")
        check_autograd()
        signature, state = self._signature(module, arguments)
        if signature.proof is None:
            self._timing.drop_round()
            if signature.refused:
                return None
        else:
            self._misses[training] = 0
            if not (self._splitter.forced or self._timing.splits(kind, size)):
                return None
        run = self._split if signature.proof else self._record
        return partial(run, signature, state, partial(check_layer, inner, module), arguments)

    def _worth_checking(self, training: bool) -> bool:
        """A model that is never split is looked at ever more rarely."""
        self._misses[training] = misses = self._misses[training] + 1
        if misses > _TELL_AFTER and not self._told:
            self._tell("its shapes, arguments or attributes keep changing; a call is split once they repeat")
        return misses <= _PAUSE_AFTER or misses % min(1 << misses.bit_length() >> 2, _MAX_PAUSE) < 2

    def _signature(self, module: Any, arguments: Any) -> tuple[_Signature, State]:
        structure, tensors = flatten(arguments, texts=False)
        for tensor in tensors:
            check_tensor(tensor)
        state = self.state
        if state is None or not state.is_current():
            state = self.state = State(module, self._names)
        if state.refusal:
            raise Refusal(state.refusal)
        self._weights = self._weights or sum(t.numel() for t in state.tensors if type(t) is torch.nn.Parameter)
        shapes = tuple((tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_contiguous()) for tensor in tensors)
        frozen = bytes(tensor.requires_grad for tensor in state.tensors)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        key, known = (structure, shapes, state.flags, frozen, modes, settings()), self._signatures
        signature = known.pop(key, None)
        if signature is None:
            signature = _Signature()
            if sum(len(other.proof.trace.steps) if other.proof else 50 for other in known.values()) > _MAX_OPERATORS:
                del known[next(iter(known))]
        known[key] = signature  # the latest is last
        return signature, state

    def _record(self, signature: _Signature, state: State, call: Callable[..., Any], arguments: Any) -> Any:
        """Runs whole, and looks for a proof."""
        self._count_whole()
        before, generators = flatten(arguments), Generators()
        recorder = Recorder(before[1])
        result = recorder.run(partial(call, *arguments))
        try:
            check_side_effects(state, generators)
            check_unchanged(arguments, before)
        except Refusal as reason:
            self._writes += 1
            signature.failures += 1
            signature.proof, signature.refused = None, signature.failures >= _MAX_FAILURES
            if self._writes > 1:  # the first may have filled a cache
                self._tell(str(reason))
            return result
        recorder.attempt(recorder.finish, result)
        recorder.attempt(lambda: setattr(signature, "proof", prove(recorder.trace)))
        if recorder.refusal:  # an earlier proof stays: it holds for calls that take the earlier branches
            signature.refused = True
            self._tell(recorder.refusal)
        return result

    def _split(self, signature: _Signature, state: State, call: Callable[..., Any], arguments: Any) -> Any:
        assert signature.proof
        self._switch(split=True)
        try:
            result, signature.proof = self._splitter.attempt(signature.proof, state, call, arguments)
        except (Refusal, Exception) as error:
            reason = explain(error, "it fails on a part of the batch")
        else:
            signature.failures = max(signature.failures - 0.25, 0)
            return result
        # An error that is the script's own now comes as under plain python, and counts as no failure.
        self._timing.drop_round()
        if state.changes():  # a signal's handler has written, and the record is not to blame
            return call(*arguments)
        result = self._record(signature, state, call, arguments)
        signature.failures += 1
        if signature.failures > 1 and not signature.refused:  # one may be a rare branch
            self._tell(reason)
        if signature.failures >= _MAX_FAILURES:
            signature.proof, signature.refused = None, True
        return result

    def _tell(self, reason: str) -> None:
        self._told = True
        self._splitter.tell(self._name, reason)

    def _count_whole(self) -> None:
        self._switch(split=False)
        if torch.is_grad_enabled():
            count_model_call(())

    def _switch(self, split: bool) -> None:
        """The heaps of the way that ends would keep a step's activations. Refilling costs, so trims grow rarer."""
        if split != self._switches % 2:
            self._switches += 1
            if self._switches < 8 or self._switches & (self._switches - 1) == 0:
                memory.trim()
