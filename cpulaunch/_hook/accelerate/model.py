"""Calls one model with the accelerations that fit it, and drops those that turn out not to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..notices import first_line, notices
from ..safety import guarded, say
from . import compiler, layout, precision
from .nested import leaves, map_tensors
from .snapshot import Snapshot

# How torch, NumPy and a model's own checks refuse a layout, a precision or a compilation.
_REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Shared:
    """What holds for all models of the process."""

    def __init__(self, use: list[str], plain_call: Callable[..., Any], thread: Any) -> None:
        self.plain_call = plain_call
        self.thread = thread
        self.channels_last = "channels_last" in use
        self.bf16 = "bf16" in use
        self.backwards = compiler.Backwards() if "compile" in use else None
        self.ipex: Callable[[Any], bool] | None = None
        self.views_allowed = False
        if self.bf16:
            precision.allow_numpy()
        if "ipex" in use:
            from .ipex import Ipex

            self.ipex = guarded(Ipex().optimize)


class Model:
    """Our record of one module. It holds no reference to the module, and the module none to it."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._fitting: list[str] | None = None
        self._calls = 0
        self._compiled: Callable[..., Any] | None = None
        self._awaits_ipex = shared.ipex is not None

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            use, inputs = self._choose(module, (args, kwargs))
            snapshot = Snapshot(module, inputs, first_call=self._calls == 0) if use else None
        except Exception as error:
            notices.tell(f"{type(module).__name__} runs without accelerations ({first_line(error)})")
            self._fitting, snapshot = [], None
        if snapshot is None:
            return self._shared.plain_call(module, *args, **kwargs)
        self._calls += 1
        attempt = partial(self._attempt, module, args, kwargs, inputs, snapshot)
        # First all, then without each in turn, so that only the misfit goes; at last as plain python.
        choices = [use, *([name for name in use if name != left] for left in use if len(use) > 1)]
        reason = ""
        for chosen in choices:
            try:
                result = attempt(chosen)
                break
            except _REFUSALS as error:
                if not snapshot.restore():
                    say(f"{type(module).__name__} failed and cannot be retried; try without {_flags(use)}")
                    raise
                reason = reason or first_line(error)
        else:
            # An error here is the script's own, and costs no acceleration.
            chosen, result = [], attempt([])
        if chosen != use:
            self._drop(module, [name for name in use if name not in chosen], reason)
        return result

    def _choose(self, module: Any, arguments: object) -> tuple[list[str], list[Any]]:
        """The accelerations for this call, and the tensors among its arguments."""
        if self._fitting == [] and not self._awaits_ipex:
            return [], []
        values = leaves(arguments)
        if not _is_real_work(values):
            return [], []
        if self._fitting is None:
            if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                return [], []
            self._fitting = self._survey(module)
        shared = self._shared
        if self._awaits_ipex and shared.ipex:
            self._awaits_ipex = shared.ipex(module) is False
        inputs = [value for value in values if isinstance(value, torch.Tensor)]
        possible = {
            "compile": lambda: shared.backwards and shared.backwards.allow_compiling(inputs),
            "channels_last": lambda: shared.channels_last,
            "bf16": lambda: not precision.chosen_by_script(inputs),
        }
        return [name for name in self._fitting if possible[name]()], inputs  # type: ignore[no-untyped-call]

    def _survey(self, module: Any) -> list[str]:
        shared, fitting = self._shared, []
        if not compiler.is_compiled_by_script(module):
            if shared.backwards and compiler.suits(module):
                fitting.append("compile")
            # A convolution on its own would only convert there and back.
            layers = (layer for child in module.children() for layer in child.modules())
            if shared.channels_last and any(isinstance(layer, layout.CONVOLUTIONS) for layer in layers):
                fitting.append("channels_last")
                if not shared.views_allowed:
                    shared.views_allowed = True
                    layout.allow_any_view()
        if shared.bf16 and precision.suits(module):
            fitting.append("bf16")
        return fitting

    def _attempt(
        self,
        module: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Any],
        snapshot: Snapshot,
        use: list[str],
    ) -> Any:
        if "compile" in use and self._compiled is None:
            self._compiled = compiler.compiled_call()
        function = self._compiled if "compile" in use and self._compiled else self._shared.plain_call
        call = partial(function, module, *args, **kwargs)
        # The compiler chooses layouts itself.
        converting = self._shared.thread.converting = "channels_last" in use and "compile" not in use
        if converting:
            call = partial(layout.checking_views, call)
        if "bf16" in use:
            result = precision.in_bf16(call)
            snapshot.change_new_buffers(precision.widened)
        else:
            result = call()
        if converting and not layout.chosen_by_script(inputs):
            snapshot.change_new_buffers(layout.to_usual)
            return map_tensors(layout.to_usual, result)
        return result

    def _drop(self, module: Any, misfits: list[str], reason: str) -> None:
        self._fitting = [name for name in self._fitting or () if name not in misfits]
        if "channels_last" in misfits:
            self._shared.channels_last = False
        notices.tell(f"{type(module).__name__} goes on without {_flags(misfits)}, which does not fit ({reason})")


def _is_real_work(values: list[Any]) -> bool:
    """Not tracing for an export, which must record the script's own model, nor loading data."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if type(value) not in _PLAIN_TENSORS or not value.is_cpu:
                return False
        elif isinstance(value, torch.fx.Proxy):
            return False
    return not (
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.utils.data.get_worker_info()
    )


def _flags(names: list[str]) -> str:
    return " and ".join("--" + name.replace("_", "-") for name in names)
