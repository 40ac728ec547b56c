"""Lets MKL choose its kernels by an AMD processor's instructions, and not by its maker.

MKL asks functions of its own whether the processor is Intel's, and finds them through the dynamic linker.
A library that is loaded first answers for them. MKL still checks which instructions there are.
The library is built by hand, since compute nodes often have no compiler.
"""

from __future__ import annotations

import os
import struct

from ..core.imports import before_import
from ..core.notices import first_line, notices
from ..core.steps import on_backward
from ..core.torch_internals import EXTENSION, resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_QUESTIONS = ("mkl_serv_intel_cpu_true", "mkl_serv_intel_cpu")
_GETTERS = ("mkl_serv_get_cpu_true", "mkl_serv_get_cpu")  # MKL 2025 asks these for the function to ask
_asked_to_load = False

_PAGE = 0x1000
_HEADER, _SEGMENT, _SYMBOL, _TAG = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"))
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
_ET_DYN, _EM_X86_64 = 3, 62
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_GLOBAL_FUNCTION, _ANY_SECTION = 0x12, 1
_RETURN_ONE = bytes.fromhex("f30f1efa b801000000 c3")  # endbr64; mov eax, 1; ret
_RETURN_THAT = bytes.fromhex("f30f1efa 488d05ebffffff c3")  # endbr64; lea rax, [the code above]; ret
_SEGMENTS, _TAGS = 4, 6


def install() -> None:
    # conda's NumPy loads the MKL that torch will share, and one MKL must get one answer throughout.
    for module in ("numpy", "torch"):
        before_import(module, _answer_first)


def _answer_first() -> None:
    global _asked_to_load
    import ctypes

    if _asked_to_load:
        return
    _asked_to_load = True
    try:
        # In memory, since clusters often forbid running code from /tmp. It stays open: debuggers read it by its path.
        file = _memory_file()
        os.write(file, library_returning_one(_QUESTIONS, _GETTERS))
        ctypes.CDLL(f"/proc/{os.readlink('/proc/self')}/fd/../fd/{file}", os.RTLD_GLOBAL)
    except OSError as error:
        notices.tell(f"--fast-mkl cannot load its library here, and MKL stays as it is ({first_line(error)})")
        return

    # Not sooner: asking makes MKL read its variables, which the script may still set.
    def check_once(loss: object) -> None:
        unsubscribe()
        _check(resolve("torch:"))

    unsubscribe = on_backward(check_once)


def _check(torch: Any) -> None:
    """An MKL may ask other functions, or keep them from the linker. So it is asked which kernels it has chosen."""
    import ctypes

    class Version(ctypes.Structure):
        _fields_ = (("numbers", ctypes.c_int * 4), ("texts", ctypes.c_char_p * 8))

    if not torch.backends.mkl.is_available():
        return notices.tell("--fast-mkl has no effect: this torch does not use MKL")
    # The search goes on into the libraries that this one needs.
    library, version = ctypes.CDLL(resolve(EXTENSION).__file__, os.RTLD_NOLOAD), Version()
    if not hasattr(library, "mkl_serv_get_version"):
        return notices.tell("--fast-mkl may have no effect: this MKL does not tell which kernels it uses")
    library.mkl_serv_get_version(ctypes.byref(version))
    if not any(b"Vector Extensions" in (text or b"") for text in version.texts[:3]):
        notices.tell(f"--fast-mkl has no effect: MKL {version.numbers[0]} keeps to its generic kernels")


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("cpulaunch-mkl")
    import tempfile  # Pythons built for an old glibc, like conda's, lack the call

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def library_returning_one(functions: tuple[str, ...], getters: tuple[str, ...] = ()) -> bytes:
    """An x86-64 shared library whose functions return 1, and whose getters return such a function."""
    names = functions + getters
    count = len(names) + 1  # the first symbol is the null one
    strings = "\0".join(("", *names, "")).encode()
    # One hash bucket, whose chain runs from the last symbol to the first.
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))

    tags_at = _HEADER.size + _SEGMENTS * _SEGMENT.size
    symbols_at = tags_at + _TAGS * _TAG.size
    hashes_at = symbols_at + count * _SYMBOL.size
    strings_at = hashes_at + len(hashes)
    code_at = strings_at + len(strings)
    size = code_at + len(_RETURN_ONE + _RETURN_THAT)
    copy_at = (size // _PAGE + 1) * _PAGE

    def segment(kind: int, rights: int, offset: int, address: int, length: int) -> bytes:
        return _SEGMENT.pack(kind, rights, offset, address, address, length, length, _PAGE if kind == _PT_LOAD else 8)

    def symbol(name: str) -> bytes:
        name_at = strings.index(f"\0{name}\0".encode()) + 1
        address = code_at + (len(_RETURN_ONE) if name in getters else 0)
        return _SYMBOL.pack(name_at, _GLOBAL_FUNCTION, 0, _ANY_SECTION, address, 0)

    tags = {
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(strings),
        _DT_SYMENT: _SYMBOL.size,
        _DT_NULL: 0,
    }
    sizes = (_HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0)
    parts = [
        _HEADER.pack(_IDENTITY, _ET_DYN, _EM_X86_64, 1, 0, _HEADER.size, 0, 0, *sizes),
        segment(_PT_LOAD, _READ_EXECUTE, 0, 0, size),
        # The same bytes once more, since the loader writes to the tags.
        segment(_PT_LOAD, _READ_WRITE, 0, copy_at, size),
        segment(_PT_DYNAMIC, _READ_WRITE, tags_at, copy_at + tags_at, _TAGS * _TAG.size),
        segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0),  # without it, the stack would become executable
        *(_TAG.pack(*tag) for tag in tags.items()),
        bytes(_SYMBOL.size),
        *map(symbol, names),
    ]
    return b"".join([*parts, hashes, strings, _RETURN_ONE, _RETURN_THAT])
