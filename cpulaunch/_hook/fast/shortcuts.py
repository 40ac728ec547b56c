"""Offers the calls of one of torch's methods to a quicker function, as operators.py does for its operators."""

from __future__ import annotations

from collections.abc import Callable
from inspect import unwrap
from types import FunctionType, MethodType
from typing import Any

import torch

from ..core.patching import patch
from ..core.torch_classes import IS_SKIPPED_BY_COMPILER, skipped_by_compiler
from ..core.torch_internals import compiled_frames_test
from . import handles


def shortcut(target: str, attempt: Callable[..., Any]) -> None:
    """`attempt` has the method's signature, and returns NotImplemented for a call that it leaves to torch.

    It is not asked while anything compiles, traces, transforms or follows this thread's calls of torch.
    """
    is_compiling, in_compiled_frame = torch.compiler.is_dynamo_compiling, compiled_frames_test(torch)
    unobserved = handles.builtin("unobserved")
    attempt = FunctionType(attempt.__code__, attempt.__globals__, None, attempt.__defaults__)
    attempt.__qualname__ = target.partition(":")[2]  # for the error of a call with wrong arguments
    skipped_by_compiler(attempt)

    def wrap(inner: Any) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            is_ours = not is_compiling() and not in_compiled_frame() and unobserved()
            result = attempt(*args, **kwargs) if is_ours else NotImplemented
            return inner(*args, **kwargs) if result is NotImplemented else result

        # TorchScript reads the original's source, but looks its names up in the globals of what it was given.
        return FunctionType(method.__code__, unwrap(inner).__globals__, closure=method.__closure__)

    patch("fast", target, wrap)
    if target.endswith(".forward"):
        patch("fast", IS_SKIPPED_BY_COMPILER, _judging_the_original)


def _judging_the_original(inner: Any) -> Any:
    """torch.compile enters one of torch's own modules from a frame that it makes, and any other through `forward`."""

    def check(subject: Any, *args: Any, **kwargs: Any) -> Any:
        function = subject.__func__ if type(subject) is MethodType else subject
        is_ours = type(function) is FunctionType and function.__code__.co_filename == check.__code__.co_filename
        return inner(unwrap(function) if is_ours else subject, *args, **kwargs)

    return check
