"""Channels-last for the activations between convolutions, decided for each operator before it runs.

While an activation is channels-last, its class is `_Rearranged`. The operators listed here take it as it is. Any other
use first puts it, in place, into the layout and the class that it has under plain python. So the script never sees
ours, and weights, gradients, optimizer state and checkpoints keep theirs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..core import torch_internals as internals
from ..core.notices import notices
from ..core.patching import patch
from ..core.tensors import tensors_in

CONVOLUTIONS = (torch.nn.Conv2d, torch.nn.ConvTranspose2d, torch.nn.Conv3d, torch.nn.ConvTranspose3d)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _functions(names: str) -> set[Any]:
    """Each spelling of these operators, as `__torch_function__` is given it."""
    found = (getattr(owner, name + end, None) for name in names.split() for end in ("", "_") for owner in _OWNERS)
    return {getattr(value, "__get__", value) if not callable(value) else value for value in found} - {None}


_OWNERS = (torch, torch.Tensor, functional)
_QUERIES = _functions(
    "shape size dim ndim numel __len__ dtype is_floating_point is_complex device is_cpu is_cuda is_meta is_nested "
    "is_sparse is_quantized layout requires_grad is_leaf _version"
)
_CONVOLVING = _functions("conv2d conv3d conv_transpose2d conv_transpose3d")
# Their results are no views, and have the same values in any layout. Dropout is missing: its masks follow memory.
_FOLLOWING = _CONVOLVING | _functions(
    "batch_norm group_norm max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d interpolate pad cat mean "
    "relu relu6 leaky_relu prelu hardtanh hardswish hardsigmoid silu gelu elu selu mish sigmoid tanh softplus clamp "
    "add sub mul div __rsub__"
)
_DROPOUTS = {functional.dropout, functional.dropout2d, functional.dropout3d}
_without_subclasses = internals.resolve(internals.WITHOUT_SUBCLASSES)
_dispatch_modes = internals.resolve(internals.DISPATCH_MODES)
_in_functorch = internals.resolve(internals.IN_FUNCTORCH)


class _Thread(threading.local):
    converting = False  # true inside a model


thread = _Thread()
_script_compiles = _rearranged_any = False


def install() -> None:
    """TorchScript, compiled code and the C extensions behind a Function take tensors without `__torch_function__`."""
    for target in (
        "torch.autograd.function:Function.apply",
        "torch:ScriptMethod.__call__",
        "torch.jit:ScriptFunction.__call__",
    ):
        patch("accelerate", target, _restoring)
    patch("accelerate", "torch:compile", _noting_compilation)


def _restoring(inner: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _rearranged_any:
            restore_all((args, kwargs))
        return inner(*args, **kwargs)

    return call


def _noting_compilation(inner: Any) -> Any:
    def compile(*args: Any, **kwargs: Any) -> Any:
        global _script_compiles
        _script_compiles = True
        return inner(*args, **kwargs)

    return compile


def call_layer(call: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any], convert: bool = True) -> Any:
    """`call(module, *args, **kwargs)`. The result of a convolution is channels-last."""
    global _rearranged_any
    if internals.has_forward_hooks(module) and not isinstance(module, torch.jit.ScriptModule):
        restore_all((args, kwargs))  # hooks look at types, and keep what they are given
        with module.register_forward_hook(_restore_result, prepend=True):
            return call(module, *args, **kwargs)
    if not (convert and args and type(args[0]) is torch.Tensor and isinstance(module, CONVOLUTIONS)):
        return call(module, *args, **kwargs)
    if _script_compiles:
        notices.tell("--channels-last is off: torch.compile is in use, and chooses layouts itself")
        return call(module, *args, **kwargs)
    _rearranged_any, args[0].__class__ = True, _Input
    try:
        return call(module, *args, **kwargs)
    finally:
        args[0].__class__ = torch.Tensor


def _restore_result(module: Any, args: Any, result: Any) -> None:
    restore_all(result)


class _Rearranged(torch.Tensor):  # type: ignore[misc]
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _without_subclasses():
            if function in _QUERIES:
                return function(*args, **kwargs)
            if function in _DROPOUTS and (kwargs.get("p") == 0 or kwargs.get("training") is False):
                return args[0]
            if function in _FOLLOWING and _fits(function, types, args, kwargs):
                return _follow(function, args, kwargs)
            if not restore_all((args, kwargs)):  # it is in a container that we do not know
                return function(*args, **kwargs)
        return function(*args, **kwargs)


class _Input(_Rearranged):
    """A tensor in the script's layout, for as long as a convolution's module is called with it."""

    __slots__ = ()


_KNOWN_TYPES = {torch.Tensor, torch.nn.Parameter, _Rearranged, _Input}


def _fits(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is ordinary work, whose result has the usual layout under plain python."""
    if not (thread.converting and args and _KNOWN_TYPES.issuperset(types)) or "out" in kwargs:
        return False
    if torch.jit.is_tracing() or _dispatch_modes() or _in_functorch():
        return False
    tensors = tensors_in((args, kwargs))
    dimensions = tensors[0].dim()
    if dimensions not in _FORMATS or (_writes(function, kwargs) and type(args[0]) is not _Rearranged):
        return False
    if function in _CONVOLVING and (len(tensors) < 2 or tensors[1].dim() != dimensions):  # no batch dimension
        return False
    return all(type(tensor) is _Rearranged or _is_usual(tensor, dimensions) for tensor in tensors)


def _is_usual(tensor: Any, dimensions: int) -> bool:
    if not (tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and tensor.is_floating_point()):
        return False
    if tensor.dim() != dimensions:
        return bool(tensor.dim() < dimensions and tensor.is_contiguous())
    strides = tensor.stride()
    return bool(tensor.numel() and strides[-1] == 1 and list(strides) == sorted(strides, reverse=True))


def _writes(function: Any, kwargs: dict[str, Any]) -> bool:
    name = function.__name__
    return bool(kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")))


def _follow(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first, convolving = args[0], function in _CONVOLVING
    rest = [_operand(value, convert=not convolving) for value in args[1:]]
    kwargs = {name: _operand(value, convert=not convolving) for name, value in kwargs.items()}
    if _writes(function, kwargs):
        first.__class__ = torch.Tensor
        try:
            return function(first, *rest, **kwargs)
        finally:
            first.__class__ = _Rearranged
    result = function(_operand(first, convert=True), *rest, **kwargs)
    if type(result) is torch.Tensor and result.dim() in _FORMATS:
        result.__class__ = _Rearranged
    return result


def _operand(value: Any, convert: bool) -> Any:
    """What the operator gets in place of `value`."""
    if type(value) is _Rearranged:
        return value[...]  # an alias: what the operator saves for its backward pass must not be rearranged later
    if type(value) in (list, tuple) and value and isinstance(value[0], torch.Tensor):
        return [_operand(item, convert) for item in value]
    if not isinstance(value, torch.Tensor) or value.dim() not in _FORMATS:
        return value
    ours = _copy(value[...], _FORMATS[value.dim()]) if convert else value[...]
    if ours.requires_grad and torch.is_grad_enabled():
        ours.register_hook(_usual_gradient)
    return ours


def _copy(tensor: Any, layout: Any) -> Any:
    """Through `contiguous`, which --fast-transposes replaces, unless that would keep ambiguous strides."""
    copy = tensor.clone if tensor.is_contiguous(memory_format=layout) else tensor.contiguous
    return copy(memory_format=layout)


def _usual_gradient(gradient: Any) -> Any:
    return None if gradient is None else gradient.contiguous()


def _channels_last_gradients(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """Operators are several times slower on tensors whose layouts differ."""
    if _in_functorch():
        return gradients
    return tuple(
        each.contiguous(memory_format=_FORMATS[each.dim()])
        if each is not None and each.layout is torch.strided and each.dim() in _FORMATS
        else each
        for each in gradients
    )


def restore_all(value: Any) -> bool:
    """Give the tensors in `value` the layout and class of plain python. False if all had them."""
    ours = [tensor for tensor in tensors_in(value) if isinstance(tensor, _Rearranged)]
    for tensor in ours:
        rearranged, tensor.__class__ = type(tensor) is _Rearranged, torch.Tensor
        if rearranged:
            _restore(tensor)
    return bool(ours)


def _restore(tensor: Any) -> None:
    with internals.resolve(internals.WITHOUT_OVERRIDES)():
        if not tensor.is_contiguous() or tensor.stride(1) == 1:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = _copy(tensor.data, torch.contiguous_format)
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(_channels_last_gradients)
