"""Builds the C sources in this folder at their first use, keeps the result in the user's cache, and calls it."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..notices import first_line, notices

SOURCES = Path(__file__).parent
_FLAGS = "-std=gnu11 -O2 -fPIC -fopenmp -ffp-contract=fast -fno-math-errno -fno-strict-aliasing"
_VECTOR_FLAGS = {"AVX512": "-mavx512f -mavx512dq -mfma", "AVX2": "-mavx2 -mfma -mtune=haswell"}
_BUILD_SECONDS = 120
_FILE = "library.so"

_libraries: dict[str, Library | None] = {}
_building = threading.RLock()


class Library:
    """The functions of one source. They return nothing, and run without the GIL.

    A tensor or None is passed as a pointer, an int as int64_t, a float as double, a tuple as an array of int64_t.
    """

    def __init__(self, path: Path) -> None:
        self._loaded = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = self._loaded[name]
        function.restype = None

        def call(*arguments: Any) -> None:
            torch.get_num_threads()  # gives a new thread's OpenMP team the size that torch would
            function(*[_TO_C.get(type(argument), _pointer)(argument) for argument in arguments])

        setattr(self, name, call)
        return call


def _pointer(tensor: Any) -> Any:
    return None if tensor is None else ctypes.c_void_p(tensor.data_ptr())


def _array(numbers: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)


_TO_C: dict[type, Callable[[Any], Any]] = {
    int: ctypes.c_int64,
    bool: ctypes.c_int64,
    float: ctypes.c_double,
    tuple: _array,
    torch.Size: _array,
}


def load(name: str) -> Any:
    """The Library of NAME.c. Where it cannot be had, None, and one line tells why."""
    if name not in _libraries:
        with _building:
            if name not in _libraries:
                try:
                    _libraries[name] = build(name, torch.backends.cpu.get_cpu_capability())
                except (OSError, subprocess.SubprocessError) as error:
                    _libraries[name] = None
                    notices.tell(f"--fast runs torch's own operators in place of its C code ({first_line(error)})")
    return _libraries[name]


def build(name: str, instructions: str) -> Library:
    """NAME.c for the vector instructions that torch calls "AVX512", "AVX2" or anything else."""
    source = SOURCES / f"{name}.c"
    flags = f"{_FLAGS} {_VECTOR_FLAGS.get(instructions, '')}".split()
    # The compiler is not part of the key, so that a node without one uses what another node has built.
    key = hashlib.sha256(" ".join([platform.machine(), *flags]).encode())
    for path in (source, *sorted(SOURCES.glob("*.h"))):
        key.update(path.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "cpulaunch", "kernels", f"{name}-{key.hexdigest()[:16]}")
    with suppress(OSError):
        if not (folder / _FILE).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                built = _compile(source, flags, Path(scratch))
                # A folder cannot be renamed onto a full one. So the first of many ranks wins, with no lock, and
                # no file is replaced that another node has mapped.
                with suppress(OSError):
                    built.rename(folder)
        return Library(folder / _FILE)
    with tempfile.TemporaryDirectory() as scratch:  # the cache is read-only, full, damaged or mounted noexec
        return Library(_compile(source, flags, Path(scratch)) / _FILE)


def _compile(source: Path, flags: list[str], scratch: Path) -> Path:
    """A new folder in `scratch` that holds the library."""
    compiler = shutil.which("gcc") or shutil.which("cc")
    if compiler is None:
        raise FileNotFoundError("no gcc on PATH; install or load one, or run once on a like node that has one")
    folder = scratch / "built"
    folder.mkdir()
    _run([compiler, *flags, "-c", source, "-o", scratch / "object.o"])
    # With no library linked, OpenMP is the one that torch loaded, and the file suits a node with another libc.
    _run([compiler, "-shared", "-nostdlib", scratch / "object.o", "-lgcc", "-o", folder / _FILE])
    with open(folder / _FILE, "rb") as file:
        os.fsync(file.fileno())
    return folder


def _run(command: list[str | Path]) -> None:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=_BUILD_SECONDS,
        env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else done.stderr}")
