"""Channels-last for activations only.

A convolution follows the layout of its input. So the weights stay as they are, and gradients, optimizer
state, DDP's buckets and checkpoints with them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .snapshot import version

CONVOLUTIONS = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
_NO_SUCH_VIEW = "view size is not compatible"


class WriteThroughView(RuntimeError):
    """The model wrote to a view, or to its base, where channels-last had made that view a copy."""


class _Copy(NamedTuple):
    base: Any
    base_version: int | None
    copy: Any
    copy_version: int | None


class _Thread(threading.local):
    copies: list[_Copy] | None = None  # a list during a model's call


_thread = _Thread()


def on_first_convolution(callback: Callable[[], None]) -> None:
    """A job without convolutions then runs no code of ours."""
    base = torch.nn.modules.conv._ConvNd

    def announcing(method: Callable[..., None]) -> Callable[..., None]:
        def announce(module: Any, /, *args: Any, **kwargs: Any) -> None:
            method(module, *args, **kwargs)
            if isinstance(module, CONVOLUTIONS) and pending:
                pending.pop()()

        announce.__wrapped__ = method  # type: ignore[attr-defined]
        return announce

    pending = [callback]
    base.__init__, base.__setstate__ = announcing(base.__init__), announcing(base.__setstate__)


def to_channels_last(tensor: Any) -> Any:
    if type(tensor) is torch.Tensor and tensor.dim() == 4 and _is_dense(tensor):
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor


def to_usual(tensor: Any) -> Any:
    """What leaves the model is laid out as the script expects."""
    if _is_dense(tensor) and tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.contiguous()
    return tensor


def chosen_by_script(inputs: list[Any]) -> bool:
    """Whether the script passes channels-last itself, and so expects it back."""
    return any(
        tensor.dim() == 4
        and _is_dense(tensor)
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=torch.channels_last)
        for tensor in inputs
    )


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def allow_any_view() -> None:
    """Make `x.view(n, -1)` work on channels-last tensors."""
    view, view_as = torch.Tensor.view, torch.Tensor.view_as

    def lenient(method: Callable[..., Any]) -> Callable[..., Any]:
        def view(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return method(tensor, *args, **kwargs)
            except RuntimeError as error:
                if _NO_SUCH_VIEW not in str(error):
                    raise
            return method(_viewable(tensor), *args, **kwargs)

        # Tensor subclasses and tracers tell methods by name.
        view.__name__, view.__qualname__ = method.__name__, method.__qualname__
        return view

    torch.Tensor.view, torch.Tensor.view_as = lenient(view), lenient(view_as)


def _viewable(tensor: Any) -> Any:
    if _thread.copies is None and tensor._base is None and not tensor.is_inference():
        # The script holds an activation, from a hook say. Rearranged in place, it has true views.
        tensor.data = tensor.data.contiguous()
        return tensor
    copy = tensor.contiguous()
    if _thread.copies is not None:
        _thread.copies.append(_Copy(tensor, version(tensor), copy, version(copy)))
    return copy


def checking_views(call: Callable[[], Any]) -> Any:
    """The result of `call`, provided that no view which had to be a copy behaved unlike a view."""
    copies: list[_Copy] = []
    _thread.copies = copies
    try:
        result = call()
    finally:
        _thread.copies = None
    for base, base_version, copy, copy_version in copies:
        if base_version is None or copy_version is None:
            written = not torch.allclose(base, copy, rtol=0, atol=0, equal_nan=True)
        else:
            written = (version(base), version(copy)) != (base_version, copy_version)
        if written:
            raise WriteThroughView("the model writes in place through a .view() of an activation")
    return result
