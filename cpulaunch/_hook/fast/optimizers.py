"""Sends the updates of Adam, AdamW, SGD and Adagrad to torch's fused kernels.

The choice is made in the functions that `Optimizer.step` calls, so the optimizer object, and with it
every checkpoint, never learns of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from ..core.notices import notices
from ..core.patching import patch
from ..core.torch_internals import mark_written

_PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}
_kind = attrgetter("dtype", "is_cpu")
_ORDINARY = {(torch.float32, True)}
_PRECISIONS = (torch.float32, torch.float64)
# Each function's leading arguments are lists with an entry per parameter: the parameter, its gradient
# and its state. So many of them are shaped like the parameter; step counts follow.
_SHAPED_LISTS = {"adam": 5, "adamw": 5, "sgd": 3, "adagrad": 3}


def install() -> None:
    for name, shaped in _SHAPED_LISTS.items():
        patch("fast", f"torch.optim.{name}:{name}", partial(_fusing, shaped=shaped))


def _fusing(update: Callable[..., None], shaped: int) -> Callable[..., None]:
    is_compiling = torch.compiler.is_compiling

    def run_fused(lists: Any, options: dict[str, Any]) -> None:
        update(*lists, **{**options, "fused": True, "foreach": False})
        # torch's kernels leave this out. Autograd's check of saved tensors relies on it, and so do caches of weights.
        mark_written(list(chain(lists[0], *lists[2:shaped])))

    def fused_where_it_fits(*lists: Any, **options: Any) -> None:
        if is_compiling() or len(lists) < shaped or not _may_fuse(options):
            return update(*lists, **options)
        columns = [tensors for tensors in lists[:shaped] if tensors]
        # SGD creates its momentum buffers in its first step, and returns them through the list.
        if not columns or type(None) in map(type, columns[-1]):
            return update(*lists, **options)
        if not options.get("has_sparse_grad") and _all_ordinary(columns):
            return run_fused(lists, options)
        fits = [_fits(*row) for row in zip(*columns)]
        if not all(fits):
            notices.tell("--fused-optimizer: sparse, complex, 16-bit or strided parameters keep the plain update")
            update(*_select(lists, fits, False), **options)
            options.update({name: False for name in ("has_sparse_grad", "has_complex") if name in options})
        return run_fused(_select(lists, fits, True), options)

    return fused_where_it_fits


def _may_fuse(options: dict[str, Any]) -> bool:
    return not (
        options.get("fused")
        or options.get("differentiable")
        or options.get("capturable")
        or torch.Tensor in map(type, options.values())
    )


def _all_ordinary(columns: list[list[Any]]) -> bool:
    """`_fits` for the usual case, with no loop in Python: a small model takes a thousand steps a second."""
    parameters, tensors = columns[0], list(chain(*columns))
    return (
        _PLAIN_TENSORS.issuperset(map(type, parameters))
        and set(map(_kind, tensors)) == _ORDINARY
        and all(map(torch.Tensor.is_contiguous, tensors))
        and list(map(torch.Tensor.numel, tensors)) == list(map(torch.Tensor.numel, parameters)) * len(columns)
    )


def _fits(parameter: Any, gradient: Any, *state: Any) -> bool:
    """The kernels walk raw memory, and check neither that it is dense nor that all is in one order."""
    dtype = parameter.dtype
    if type(parameter) not in _PLAIN_TENSORS or dtype not in _PRECISIONS or not parameter.is_cpu:
        return False
    if parameter.layout is not torch.strided or gradient.layout is not torch.strided:
        return False
    shape = parameter.shape
    order = torch.contiguous_format if parameter.is_contiguous() else torch.channels_last
    for tensor in (parameter, gradient, *state):
        if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous(memory_format=order):
            return False
    return True


def _select(lists: tuple[Any, ...], fits: list[bool], wanted: bool) -> list[list[Any]]:
    return [[tensor for tensor, fit in zip(tensors, fits) if fit is wanted] for tensors in lists]
