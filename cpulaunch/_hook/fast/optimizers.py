"""The step of Adam, AdamW, SGD, RMSprop and Adagrad, as one native call for each parameter group.

Nothing is kept between steps: options, gradients and state are read from the optimizer each time. torch creates
the state, and its own step takes each parameter that C declines. Hooks and schedulers wrap ours as they would it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from ..core import torch_classes as classes
from ..core import torch_dispatcher as dispatcher
from ..core import torch_internals as internals
from ..core.patching import patch
from . import handles, native
from .operators import ran

Group = dict[str, Any]


class _Rule(NamedTuple):
    number: int  # in optimizers.h
    options: tuple[str, ...]  # its fields of UpdateOptions, beside weight_decay and maximize
    state: Callable[[Any], tuple[str, ...]]  # from the UpdateOptions


def _adam_state(options: Any) -> tuple[str, ...]:
    return ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 4 if options.amsgrad else 3]


def _sgd_state(options: Any) -> tuple[str, ...]:
    return ("momentum_buffer",) if options.momentum else ()


def _rmsprop_state(options: Any) -> tuple[str, ...]:
    return ("step", "square_avg", *_sgd_state(options), *(("grad_avg",) if options.centered else ()))


_ADAM = _Rule(0, ("eps", "amsgrad", "decoupled_weight_decay", "betas"), _adam_state)
_RULES = {
    "adam:Adam": _ADAM,
    "adamw:AdamW": _ADAM,
    "sgd:SGD": _Rule(1, ("momentum", "dampening", "nesterov"), _sgd_state),
    "rmsprop:RMSprop": _Rule(2, ("eps", "alpha", "momentum", "centered"), _rmsprop_state),
    "adagrad:Adagrad": _Rule(3, ("eps", "lr_decay"), lambda options: ("step", "sum")),
}
_COMMON = ("weight_decay", "maximize")
_OF_NO_CONCERN = ("params", "lr", "foreach", "fused", "initial_accumulator_value")
_SWITCHES = ("maximize", "amsgrad", "decoupled_weight_decay", "nesterov", "centered")


def install() -> None:
    handles.connect()
    for name, rule in _RULES.items():
        kind = internals.resolve(f"torch.optim.{name}")
        if "step" in vars(kind):
            kind = torch.optim.Adam if issubclass(kind, torch.optim.Adam) else kind  # as AdamW is from torch 2.6
            patch("fast", f"torch.optim.{name}.step", partial(_stepping, kind=kind, rule=rule))
    patch("fast", "torch.optim.optimizer:Optimizer.zero_grad", _zeroing)


def _stepping(inner: Any, kind: Any, rule: _Rule) -> Any:
    if getattr(inner, "hooked", False):  # torch puts the hooks around a class's step when it makes the first instance
        return kind.profile_hook_step(_stepping(inner.__wrapped__, kind, rule))
    updater = _Updater(kind, rule, inner)
    update = dispatcher.never_compiled(updater.update)

    def step(self: Any, closure: Any = None) -> Any:
        if not (handles.unobserved() and updater.understands(self)):
            return inner(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            update(self, group)
        return loss

    return step


class _Updater:
    def __init__(self, kind: Any, rule: _Rule, torchs_step: Any) -> None:
        self._kind, self._rule, self._torchs_step = kind, rule, torchs_step
        defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
        self._names = [name for name in (*_COMMON, *rule.options) if name in defaults]
        self._values = itemgetter(*self._names)
        # Like `differentiable`, and whatever a later release adds. We know what they do only at their defaults.
        self._others = [pair for pair in defaults.items() if pair[0] not in (*self._names, *_OF_NO_CONCERN)]
        self._converted = lru_cache(64)(self._convert)

    def understands(self, optimizer: Any) -> bool:
        """Not where a subclass or the script has replaced a part of the step, or a GradScaler takes part in it."""
        unscales = "found_inf" in vars(optimizer) or "grad_scale" in vars(optimizer)
        same = classes.has_torchs_step_parts(optimizer, self._kind)
        return same and not unscales and not optimizer.defaults.get("differentiable")

    def update(self, optimizer: Any, group: Group) -> None:
        try:
            options, keys = self._converted(self._values(group))
            lr = float(group["lr"] + 0)  # text is no number
        except (TypeError, ValueError, KeyError, RuntimeError):
            return self._leave_to_torch(optimizer, group)
        for name, default in self._others:
            if group.get(name, default) is not default:
                return self._leave_to_torch(optimizer, group)
        run = partial(_run, options, lr, keys, optimizer.state)
        if not run(group["params"]):
            if keys and not all(optimizer.state.get(each) for each in group["params"] if each.grad is not None):
                classes.create_state(optimizer, group)
            taken: dict[bool, list[Any]] = {False: [], True: []}
            for parameter in group["params"]:
                taken[run([parameter], dry_run=True)].append(parameter)
            self._leave_to_torch(optimizer, {**group, "params": taken[False]})  # first, since it may raise an error
            if not run(taken[True]):
                self._leave_to_torch(optimizer, {**group, "params": taken[True]})
        return None

    def _convert(self, values: tuple[Any, ...]) -> tuple[Any, Any]:
        named = {"decoupled_weight_decay": self._kind.__name__ == "AdamW", **dict(zip(self._names, values))}
        named["beta1"], named["beta2"] = named.pop("betas", (0, named.pop("alpha", 0)))
        if any(map(torch.is_tensor, named.values())):  # its value could change behind this cache
            raise TypeError
        fields = {name: bool(value) if name in _SWITCHES else value for name, value in named.items()}
        options = native.UpdateOptions(rule=self._rule.number, **fields)
        return options, self._rule.state(options)

    def _leave_to_torch(self, optimizer: Any, group: Group) -> None:
        """The copy shares the optimizer's state, and has only this group."""
        copy = object.__new__(self._kind)
        vars(copy).update(vars(optimizer), param_groups=[group])
        self._torchs_step(copy)


def _run(options: Any, lr: float, keys: tuple[str, ...], states: Any, among: Any, dry_run: bool = False) -> bool:
    parameters, gradients, state = [], [], []  # type: ignore[var-annotated]
    for parameter in among:
        if (gradient := parameter.grad) is not None:
            parameters.append(parameter)
            gradients.append(gradient)
            if keys:
                state += map(states[parameter].get, keys)
    arguments = options, lr, parameters, gradients, state
    if parameters and not dry_run and classes.is_profiling() and native.optimizer_update(*arguments, True):
        with torch.profiler.record_function("cpulaunch::fused_update"):
            native.optimizer_update(*arguments, False)
    elif not native.optimizer_update(*arguments, dry_run):
        return False
    if parameters and not dry_run:
        internals.mark_written(parameters + state)  # autograd's check of saved tensors relies on it, as do caches
        ran["optimizers"] += 1
    return True


def _zeroing(inner: Any) -> Any:
    def zero_grad(self: Any, set_to_none: bool = True) -> Any:
        if not set_to_none or not handles.unobserved() or classes.is_profiling():
            return inner(self, set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    return zero_grad


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def train(kind: Any, options: Group, *tensors: Any) -> list[Any]:
        parameters = [x.detach().clone() for x in tensors]
        optimizer = kind(parameters, lr=0.1, weight_decay=0.1, **options)
        for step in range(3):
            optimizer.zero_grad()
            for parameter, x in zip(parameters, tensors):
                parameter.grad = (x.detach() + step).sin()
            optimizer.step()
        return [*parameters, *(value for state in optimizer.state.values() for _, value in sorted(state.items()))]

    cases: dict[Any, Group] = {
        torch.optim.Adam: {"amsgrad": True},
        torch.optim.AdamW: {},
        torch.optim.SGD: {"momentum": 0.9, "nesterov": True},
        torch.optim.RMSprop: {"momentum": 0.5, "centered": True},
        torch.optim.Adagrad: {"lr_decay": 0.1, "maximize": True},
    }
    return [(partial(train, *case), (torch.randn(300, 221), torch.randn(5, 7).T)) for case in cases.items()]
