"""Decides for each call of one model whether it is recorded, split or left alone."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..notices import notices
from ..telemetry import count_model_call
from .attempt import Splitter
from .nested import Whole, check_unchanged, explain, flatten
from .proof import Proof, prove
from .race import Race
from .state import Generators, State, check_side_effects
from .trace import Recorder, check_layer, check_tensor

_MAX_STEPS = 50_000  # in all proofs that are kept, about 50 MB
_PATIENCE, _MAX_PAUSE = 32, 256  # calls
_MAX_FAILURES = 3


class _Case:
    """What is known of the calls with one set of shapes and flags."""

    def __init__(self) -> None:
        self.proof: Proof | None = None
        self.refused = False
        self.failures = 0.0

    def fail(self, name: str, reason: str) -> None:
        """One failure may be a cache being filled, or a rare branch. The next call is then recorded anew."""
        self.proof, self.failures = None, self.failures + 1
        if self.failures > _MAX_FAILURES - 1:
            self.refused = True
        if self.failures > 1:
            tell(name, reason)


def tell(name: str, reason: str) -> None:
    notices.tell(f"--split: {name} runs whole, because {reason}")


class Model:
    def __init__(self, name: str, splitter: Splitter) -> None:
        self._name, self._splitter = name, splitter
        self.state: State | None = None
        self._names: set[str] = set()
        self._cases: dict[object, _Case] = {}
        self._races: dict[object, Race] = {}
        self._misses = {False: 0, True: 0}  # calls in a row that could not be split, without and with gradients
        self._writes = 0
        self._was_split = False

    def call(self, inner: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            run = self._choose(inner, module, (args, kwargs))
        except (Whole, Exception) as reason:
            tell(self._name, explain(reason))
            run = None
        return run() if run else self._whole(partial(inner, module, *args, **kwargs))

    def _choose(self, inner: Callable[..., Any], module: Any, arguments: Any) -> Callable[[], Any] | None:
        start, training = time.perf_counter(), torch.is_grad_enabled()
        structure, tensors = flatten(arguments)
        for tensor in tensors:
            check_tensor(tensor)
        size = max(sum(tensor.numel() for tensor in tensors), 1)
        race = self._race(training, size)
        if race.verdict is False or not self._worth_a_look(training):
            return None
        if self.state is None or not self.state.is_current():
            self.state = State(module, self._names)
        state = self.state
        if state.refusal:
            raise Whole(state.refusal)
        shapes = tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)
        frozen = bytes(tensor.requires_grad for tensor in state.tensors)
        modes = training, torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        case = self._case((structure, shapes, state.flags, frozen, modes))
        checked = partial(check_layer, inner, module)
        whole = partial(inner, module, *arguments[0], **arguments[1])
        if case.refused:
            return None
        if case.proof is None:
            return partial(self._record, case, state, checked, arguments)
        self._misses[training] = 0
        run = partial(self._whole, whole)
        if race.splits():
            run = partial(self._split, case, state, checked, arguments)
        elif race.verdict is False:
            return None
        else:
            start = time.perf_counter()
        if race.verdict:
            return run

        def timed() -> Any:
            result = run()
            if case.proof:
                ends = [*flatten(result)[1], *tensors, *state.tensors] if training else []
                race.add(time.perf_counter() - start, size, ends)
            return result

        return timed

    def _race(self, training: bool, size: int) -> Race:
        """Sizes within a factor of four share a verdict."""
        key = training, size.bit_length() // 2
        race = self._races.get(key) or self._races.setdefault(key, Race(self._splitter.forced))
        race.splits()
        if race.verdict is False and race.ratio:
            tell(self._name, "split calls were no faster")
        return race

    def _worth_a_look(self, training: bool) -> bool:
        """A model that is never split must not pay for our checks on each call."""
        self._misses[training] = misses = self._misses[training] + 1
        if misses == _PATIENCE and not any(case.refused or case.proof is None for case in self._cases.values()):
            tell(self._name, "its shapes, arguments or attributes differ at each call")
        return misses <= _PATIENCE or misses % min(1 << misses.bit_length() >> 2, _MAX_PAUSE) < 2

    def _case(self, key: object) -> _Case:
        case = self._cases.pop(key, None)
        if case is None:
            case = _Case()
            kept = sum(len(other.proof.trace.steps) if other.proof else 50 for other in self._cases.values())
            if kept > _MAX_STEPS:
                del self._cases[next(iter(self._cases))]
        self._cases[key] = case  # the latest is last
        return case

    def _turn(self, split: bool) -> None:
        if split != self._was_split:
            self._was_split = split
            self._splitter.trim()

    def _whole(self, whole: Callable[[], Any]) -> Any:
        self._turn(split=False)
        if torch.is_grad_enabled():
            count_model_call(())
        return whole()

    def _record(self, case: _Case, state: State, call: Callable[..., Any], arguments: Any) -> Any:
        before, generators = flatten(arguments), Generators()
        recorder = Recorder(before[1])
        result = self._whole(partial(recorder.run, partial(call, *arguments)))
        try:
            check_side_effects(state, generators)
            check_unchanged(arguments, before)
        except Whole as reason:
            self._writes += 1
            case.fail(self._name, str(reason))
            if self._writes > 1:  # a counter makes each call a new case
                tell(self._name, str(reason))
            return result
        case.proof = None
        recorder.attempt(recorder.finish, result)
        recorder.attempt(lambda: setattr(case, "proof", prove(recorder.trace)))
        if recorder.refusal:
            case.refused = True
            tell(self._name, recorder.refusal)
        return result

    def _split(self, case: _Case, state: State, call: Callable[..., Any], arguments: Any) -> Any:
        assert case.proof
        self._turn(split=True)
        try:
            result, case.proof = self._splitter.attempt(case.proof, state, call, arguments)
        except (Whole, Exception) as error:
            reason = explain(error)
        else:
            case.failures = max(case.failures - 0.25, 0)
            return result
        # An error that is the script's own now comes as under plain python, and counts as no failure.
        result = self._record(case, state, call, arguments)
        proof = case.proof
        case.fail(self._name, reason)
        case.proof = proof
        return result
