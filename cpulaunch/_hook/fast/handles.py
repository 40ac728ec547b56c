"""Lets C read tensors from their Python objects, and says when a patched method may go round torch's operators."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from ..core import torch_internals as internals
from . import native

_GETTERS = ("get_data_ptr", "get_dim", "get_sizes", "get_strides", "get_dtype")
_MOST_WORDS = 32  # in a TensorImpl
_is_compiling, _is_plain_thread = torch.compiler.is_dynamo_compiling, internals.plain_dispatch()[1]
_has_function_mode, _function_modes = map(internals.resolve, (internals.HAS_FUNCTION_MODE, internals.FUNCTION_MODES))


def connect() -> None:
    """Finds the two places that torch's C interface does not tell, by looking at tensors that differ only there."""
    with torch.inference_mode(False):
        plain, other, negated = (torch.zeros(size, dtype=torch.float32, device="cpu") for size in (3, 5, 7))
        negated = internals.negated_view(negated)
    with torch.inference_mode():
        inference = plain.clone()
    words = [_words(internals.address_of(x), _MOST_WORDS) for x in (plain, other, negated, inference)]
    keys = next(at for at in range(_MOST_WORDS) if _are_keys(*(each[at] for each in words)))
    found = native.Handles(
        tensor_class=id(torch.Tensor),
        parameter_class=id(torch.nn.Parameter),
        handle_offset=8 * list(_words(id(plain), torch.Tensor.__basicsize__ // 8)).index(internals.address_of(plain)),
        keys_offset=8 * keys,
        plain_keys=words[0][keys],
        inference_keys=words[3][keys],
        **{name: _function(f"dtype_{name}")() for name in ("float32", "float64")},
        **{name: native.address_in_torch(f"aoti_torch_{name}") for name in _GETTERS},
    )
    native.handles_connect(found)


def _are_keys(plain: int, other: int, negated: int, inference: int) -> bool:
    return plain == other and bin(plain ^ negated).count("1") == 1 and 0 != inference == inference & plain != plain


def _words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int32)(native.address_in_torch(f"aoti_torch_{name}"))


def unobserved() -> bool:
    """Whether nothing traces, transforms or follows this thread's calls of torch."""
    if _is_compiling() or not _is_plain_thread():
        return False
    # set_default_device("cpu") adds a mode that changes nothing.
    return not _has_function_mode() or all(str(getattr(mode, "device", "")) == "cpu" for mode in _function_modes())
