"""Lets C read tensors from their Python objects, and says when a patched method may go round torch's operators."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

import torch

from ..core import torch_classes as classes
from ..core import torch_internals as internals
from . import native

_FUNCTIONS = (
    "get_data_ptr",
    "get_dim",
    "get_sizes",
    "get_strides",
    "get_dtype",
    "empty_strided",
    "delete_tensor_object",
    "grad_mode_is_enabled",
)
_MOST_WORDS = 32  # in a TensorImpl
_FASTCALL = 0x80
_is_compiling = torch.compiler.is_dynamo_compiling
_unobserved: Any = None
_kept: list[Any] = []  # what C has the addresses of


def connect() -> None:
    """Finds the two places that torch's C interface does not tell, by looking at tensors that differ only there."""
    global _unobserved
    library = ctypes.CDLL(internals.resolve(internals.EXTENSION).__file__, os.RTLD_NOLOAD)
    module, _, level = internals.FORWARD_AD_LEVEL.partition(":")
    _kept.extend((library, level, symbol := ctypes.create_string_buffer(classes.THREAD_SYMBOLS["keys"].encode())))
    with torch.inference_mode(False):
        plain, other, negated = (torch.zeros(size, dtype=torch.float32, device="cpu") for size in (3, 5, 7))
        negated = classes.negated_view(negated)
    with torch.inference_mode():
        inference = plain.clone()
        thread_keys = _words(native.address_in_torch(classes.THREAD_SYMBOLS["keys"]), 2)
        inference_thread_keys = tuple(thread_keys)
    words = [_words(classes.address_of(x), _MOST_WORDS) for x in (plain, other, negated, inference)]
    keys = next(at for at in range(_MOST_WORDS) if _are_keys(*(each[at] for each in words)))
    found = native.Handles(
        tensor_class=id(torch.Tensor),
        parameter_class=id(torch.nn.Parameter),
        handle_offset=8 * list(_words(id(plain), torch.Tensor.__basicsize__ // 8)).index(classes.address_of(plain)),
        keys_offset=8 * keys,
        plain_keys=words[0][keys],
        inference_keys=words[3][keys],
        **{name: constant(f"dtype_{name}") for name in ("float32", "float64")},
        **{name: native.address_in_torch(f"aoti_torch_{name}") for name in _FUNCTIONS},
        cpu=constant("device_type_cpu"),
        wrap=native.address_in_torch(next(name for name in classes.WRAP_SYMBOLS if hasattr(library, name))),
        saved_tensor_hooks=native.address_in_torch(classes.THREAD_SYMBOLS["saved tensor hooks"]),
        library=library._handle,
        thread_keys=ctypes.addressof(symbol),
        inference_thread_keys=inference_thread_keys,
        has_function_mode=id(internals.resolve(classes.HAS_FUNCTION_MODE)),
        are_modes_harmless=id(internals.are_modes_harmless),
        forward_ad=id(vars(sys.modules[module])),
        level=id(level),
    )
    native.handles_connect(found)
    _unobserved = builtin("unobserved")


def _are_keys(plain: int, other: int, negated: int, inference: int) -> bool:
    return plain == other and bin(plain ^ negated).count("1") == 1 and 0 != inference == inference & plain != plain


def _words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def constant(name: str) -> Any:
    """torch's number for something like "dtype_float32"."""
    return ctypes.CFUNCTYPE(ctypes.c_int32)(native.address_in_torch(f"aoti_torch_{name}"))()


class _Definition(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin(name: str, bound: Any = None) -> Any:
    """A function of the native library that Python calls as one of its own. It gets `bound` as its `self`."""
    code = ctypes.cast(ctypes.CDLL(native.paths[-1])[name], ctypes.c_void_p)
    _kept.append(definition := _Definition(name.encode(), code, _FASTCALL))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), bound, None)


@classes.skipped_by_compiler
def unobserved() -> bool:
    """Whether nothing traces, transforms or follows this thread's calls of torch."""
    return not _is_compiling() and _unobserved()
