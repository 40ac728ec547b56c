"""Loads the library for torch's vector width. What its headers declare becomes an attribute here.

A tensor is passed as its address, and a tuple as an array. A function that takes no PyObject runs without the GIL.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ..core import library
from ..core.torch_internals import EXTENSION, resolve

calls: Counter[str] = Counter()
_sources = library.sources()
_headers = re.sub(r"(?s)/\*.*?\*/", "", "".join(text for name, text in _sources.items() if name.endswith(".h")))
_NUMBERS: dict[str, Any] = {"i64": ctypes.c_int64, "double": ctypes.c_double, "float": ctypes.c_float}
_RESULTS = {"void": None, "Status": ctypes.c_int, **_NUMBERS}
_DTYPES = {
    "float": {torch.float32},
    "double": {torch.float64},
    "i64": {torch.int64},
    "uint8_t": {torch.uint8, torch.bool},
    "uint16_t": {torch.bfloat16, torch.float16},
}
paths: list[str] = []  # of what has been loaded
_loaded: Any = None
_bound: set[str] = set()


def torchs_width() -> str:
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def has_wide_vectors() -> bool:
    return torchs_width() != "baseline"


def load(path: str = "") -> None:
    """Raises OSError, with the cause and the fix."""
    global _loaded
    path = path or os.path.join(library.FOLDER, library.kernels_file(torchs_width()))
    if not os.path.exists(path):
        raise OSError(f"cpulaunch was installed without its native library; {library.HOW_TO_BUILD}")
    _share_openmp()
    loaded = ctypes.CDLL(path)
    if ctypes.c_int64.in_dll(loaded, "sources_digest").value != library.digest(_sources):
        raise OSError(f"the native library is older than its sources; {library.HOW_TO_BUILD}")
    _loaded = loaded
    paths.append(path)
    while _bound:
        del globals()[_bound.pop()]


def address_in_torch(symbol: str) -> int:
    """The search goes on into the libraries that torch's extension needs."""
    return ctypes.cast(ctypes.CDLL(resolve(EXTENSION).__file__, os.RTLD_NOLOAD)[symbol], ctypes.c_void_p).value or 0


def _share_openmp() -> None:
    """conda's non-MKL torch and the aarch64 wheels keep their OpenMP from other libraries."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "GOMP_parallel"):
        found = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the file's name
        process.dladdr(ctypes.c_void_p(address_in_torch("GOMP_parallel")), found)
        ctypes.CDLL(os.fsdecode(found[0] or b""), os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def end_team_before_forks() -> None:
    """Our kernels may start GNU OpenMP's threads where torch's would not, and a child would wait for those for ever."""
    process, soft = ctypes.CDLL(None), 1
    if hasattr(process, "omp_pause_resource_all") and not hasattr(process, "kmp_set_blocktime"):  # Intel's survives
        os.register_at_fork(before=partial(process.omp_pause_resource_all, soft))


def __getattr__(name: str) -> Any:
    if declared := re.search(rf"EXPORT (\w+) {name}\(([^)]*)\);", _headers):
        globals()[name] = _function(name, *declared.groups())
        _bound.add(name)
        return globals()[name]
    if struct := _struct(name):
        return globals().setdefault(name, struct)
    raise AttributeError(f"no header of the native library declares {name}")


def _function(name: str, result: str, parameters: str) -> Callable[..., Any]:
    types = [_type(*_declared(text)[0][:2]) for text in parameters.split(",") if text != "void"]
    prototype = ctypes.PYFUNCTYPE if ctypes.py_object in types else ctypes.CFUNCTYPE
    function, size_team = prototype(_RESULTS[result], *types)((name, _loaded)), torch.get_num_threads

    def call(*arguments: Any) -> Any:
        if len(arguments) != len(types):
            raise TypeError(f"{name} takes {len(types)} arguments, not {len(arguments)}")
        calls[name] += 1
        size_team()  # gives a new thread's OpenMP team the size that torch would
        value = function(*arguments)
        if value and result == "Status":
            raise RuntimeError(f"DefaultCPUAllocator: can't allocate memory for the scratch space of {name}")
        return value

    return call


def _declared(text: str) -> list[tuple[str, int, str, str]]:
    """The type, stars, name and length of each variable in a declaration like `const float *x, y[3]`."""
    base, rest = re.findall(r"(?s)(\w+)(.*)", re.sub(r"\b(const|restrict)\b", "", text))[0]
    return [(base, part.count("*"), *re.findall(r"(\w+)\[?(\w*)", part)[0]) for part in rest.split(",")]


@cache
def _type(base: str, stars: int) -> Any:
    if not stars:
        return _NUMBERS.get(base) or _struct(base)
    if special := {"PyObject": ctypes.py_object, "char": ctypes.c_char_p}.get(base):
        return special
    if stars == 1 and _struct(base):
        return ctypes.POINTER(_struct(base))
    dtypes = _DTYPES.get(base) if stars == 1 else None
    item, address = _NUMBERS.get(base if stars == 1 else "", ctypes.c_int64), ctypes.c_void_p

    def from_param(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if dtypes and value.dtype not in dtypes:
                raise TypeError(f"a tensor of {value.dtype} was passed for a {base} *")
            return address(value.data_ptr())
        return (item * len(value))(*value) if isinstance(value, (tuple, list)) else address.from_param(value)

    return type("Pointer", (), {"from_param": staticmethod(from_param)})


@cache
def _struct(name: str) -> Any:
    if not (body := re.search(rf"typedef struct \{{([^{{}}]*);\s*\}} {name};", _headers)):
        return None
    fields, pointers = [], {}
    for base, stars, field, length in (each for text in body[1].split(";") for each in _declared(text)):
        kind: Any = ctypes.c_void_p if stars else _type(base, 0)
        if length:
            kind *= int(length if length.isdigit() else re.findall(rf"#define {length} (\d+)", _headers)[0])
        elif stars:
            pointers[field] = _type(base, stars)
        fields.append((field, kind))
    names = [field for field, _ in fields]

    def __init__(self: Any, *values: Any, **named: Any) -> None:
        self.kept = named = {**dict(zip(names, values)), **named}  # what the pointers point to must live as long
        for field in pointers.keys() & named.keys():
            if isinstance(named[field], (torch.Tensor, tuple, list)):
                named = {**named, field: ctypes.cast(pointers[field].from_param(named[field]), ctypes.c_void_p)}
        if len(values) > len(names) or not named.keys() <= set(names):
            raise TypeError(f"{name} has the fields {', '.join(names)}")
        ctypes.Structure.__init__(self, **named)

    return type(name, (ctypes.Structure,), {"_fields_": fields, "__init__": __init__})
