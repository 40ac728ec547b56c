"""The private parts of modules, optimizers, distributions and nodes. Constants are as in torch_internals.py."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .imports import after_import
from .torch_internals import MODULE_HOOKS, SKIP_CODE, WILL_RUN_NODE, resolve

IS_SKIPPED_BY_COMPILER = "torch._dynamo.trace_rules:check"
HAS_FUNCTION_MODE = "torch:_C._is_torch_function_mode_enabled"


def address_of(tensor: Any) -> int:
    """Of its TensorImpl."""
    return int(tensor._cdata)


def negated_view(tensor: Any) -> Any:
    return tensor._neg_view()


def is_profiling() -> bool:
    autograd = sys.modules["torch.autograd"]
    return bool(autograd.profiler._is_profiler_enabled or autograd._profiler_enabled())


def create_state(optimizer: Any, group: Any) -> None:
    """As a step begins by doing. The other arguments are lists that it fills."""
    from inspect import signature

    optimizer._init_group(group, *([] for _ in range(len(signature(optimizer._init_group).parameters) - 1)))


def has_torchs_step_parts(optimizer: Any, kind: Any) -> bool:
    """Whether what the step of the class `kind` calls is still torch's. By module, since torch.compile wraps one."""
    update = getattr(sys.modules[kind.__module__], kind.__name__.lower())
    return bool(
        getattr(optimizer._init_group, "__module__", "") == getattr(update, "__module__", "") == kind.__module__
    )


MODULE_NAMES = (
    "_parameters",
    (*MODULE_HOOKS, "_compiled_call_impl", "forward"),
)  # its weights, and what alters a call
THREAD_SYMBOLS = {
    "keys": "_ZN3c104impl26raw_local_dispatch_key_setE",
    "saved tensor hooks": "_ZN2at23SavedTensorDefaultHooks13get_tls_stateEv",
}
WRAP_SYMBOLS = ("_Z16THPVariable_WrapRKN2at10TensorBaseE", "_Z16THPVariable_WrapN2at10TensorBaseE")  # called alike


def global_module_hooks() -> tuple[Any, ...]:
    return tuple(resolve(f"torch.nn.modules.module:_global{name}") for name in MODULE_HOOKS)


def plain_call_of(kind: Any) -> tuple[Any, ...]:
    """Owners, names and values of attributes. While they hold, calling such a module runs its hooks and `forward`."""
    return (kind, "__call__", kind._wrapped_call_impl, kind, "_call_impl", kind._call_impl)


def module_walkers(kind: Any) -> tuple[Any, ...]:
    """What `parameters` calls of the module that it is called on."""
    return kind.named_parameters, kind._named_members


def parameters_of(module: Any) -> Any:
    return module._parameters


def skipped_by_compiler(function: Any) -> Any:
    """torch.compile starts no graph at its frame. Unlike `never_compiled` this costs nothing, and spares no callee."""
    after_import(SKIP_CODE.partition(":")[0], lambda _: resolve(SKIP_CODE)(function.__code__))
    return function


def bare_apply(function: Any, backward: Callable[..., Any]) -> Any:
    """An autograd.Function's `apply` without the Python that serves functorch. The engine calls `backward` directly."""
    function._backward_cls.apply = backward
    return super(resolve("torch.autograd:Function"), function).apply


def runs_any(nodes: Any) -> bool:
    """Whether the current backward pass goes on to any of these nodes."""
    try:
        return any(map(resolve(WILL_RUN_NODE), filter(None, nodes)))
    except RuntimeError:  # one is a leaf whose gradient `autograd.grad` returns
        return True


def skip_range(record: Any) -> None:
    """For a record_function that was not entered."""
    record.run_callbacks_on_exit = False


def validates(distribution: Any) -> bool:
    return bool(distribution._validate_args)


def shape_of_a_sample(distribution: Any) -> Any:
    return distribution._batch_shape + distribution._event_shape


def init_unvalidated(init: Any, distribution: Any, shapes: tuple[Any, Any], validate_args: Any) -> None:
    """Runs Distribution's `init` without its checks, but leaves them on for the samples."""
    state = vars(distribution)
    own = state.get("_validate_args") if validate_args is None else validate_args
    init(distribution, *shapes, False)
    state["_validate_args"] = own
    if own is None:
        del state["_validate_args"]


def init_categorical(kind: Any, distribution: Any, normalized: Any, validate_args: Any) -> None:
    distribution.logits = distribution._param = normalized
    distribution._num_events = (shape := normalized.shape)[-1]
    super(kind, distribution).__init__(shape[:-1], validate_args=validate_args)


VALIDATE_SAMPLE = "torch.distributions.distribution:Distribution._validate_sample"


def validate_sample(distribution: Any, value: Any) -> None:
    if distribution._validate_args:
        distribution._validate_sample(value)
