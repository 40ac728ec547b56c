"""Lets MKL choose its kernels by an AMD processor's instructions, and not by its maker.

MKL asks two functions of its own whether the processor is Intel's, and finds them through the dynamic linker.
A library that is loaded first answers for them. MKL still checks which instructions there are.
"""

from __future__ import annotations

import os

from ..imports import before_import
from ..notices import first_line, notices
from .elf import library_returning_one

_QUESTIONS = ("mkl_serv_intel_cpu_true", "mkl_serv_intel_cpu")
_answered = False


def install() -> None:
    # conda's NumPy loads the MKL that torch will share, and one MKL must get one answer throughout.
    for module in ("numpy", "torch"):
        before_import(module, _answer_first)


def _answer_first() -> None:
    global _answered
    import ctypes

    if _answered:
        return
    _answered = True
    try:
        # In memory, since clusters often forbid running code from /tmp. It stays open: debuggers read it by its path.
        file = _memory_file()
        os.write(file, library_returning_one(_QUESTIONS))
        ctypes.CDLL(f"/proc/{os.readlink('/proc/self')}/fd/../fd/{file}", os.RTLD_GLOBAL)
    except OSError as error:
        notices.tell(f"--fast-mkl cannot load its library here, and MKL stays as it is ({first_line(error)})")


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("cpulaunch-mkl")
    import tempfile  # Pythons built for an old glibc, like conda's, lack the call

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
