"""Compiles the C sources in this folder, and keeps the results in the user's cache."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "native"
# By the names that torch gives them. Any other processor gets vectors of 128 bits.
VECTOR_FLAGS = {"AVX512": "-mavx512f -mavx512dq -mfma", "AVX2": "-mavx2 -mfma -mtune=haswell"}
_FLAGS = "-std=gnu11 -O2 -fPIC -fopenmp -ffp-contract=fast -fno-math-errno -fno-strict-aliasing"
_BUILD_SECONDS = 120
_FILE = "library.so"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cpulaunch", "kernels")


def library(name: str, instructions: str, cache: Path) -> Path:
    """The shared library of NAME.c in `cache`, which is built if it is not there."""
    source = SOURCES / f"{name}.c"
    flags = f"{_FLAGS} {VECTOR_FLAGS.get(instructions, '')}".split()
    # The compiler is not part of the key, so that a node without one uses what another node has built.
    key = hashlib.sha256(" ".join([platform.machine(), *flags]).encode())
    for path in (source, *sorted(SOURCES.glob("*.h"))):
        key.update(path.read_bytes())
    folder = cache / f"{name}-{key.hexdigest()[:16]}"
    if not (folder / _FILE).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = _compile(source, flags, Path(scratch))
            # A folder cannot be renamed onto a full one. So the first of many ranks wins, with no lock, and no file
            # is replaced that another node has mapped.
            with suppress(OSError):
                built.rename(folder)
    return folder / _FILE


def _compile(source: Path, flags: list[str], scratch: Path) -> Path:
    """A new folder in `scratch` that holds the library."""
    # conda's gcc has a longer name.
    compiler = next(filter(None, map(shutil.which, ["gcc", f"{platform.machine()}-conda-linux-gnu-gcc", "cc"])), None)
    if compiler is None:
        raise FileNotFoundError("no gcc on PATH; load one, or run `python -m cpulaunch.build_kernels` where one is")
    folder = scratch / "built"
    folder.mkdir()
    _run([compiler, *flags, "-pipe", "-c", source, "-o", scratch / "object.o"])
    # With no library linked, OpenMP is the one that torch loaded, and the file suits a node with another libc.
    _run([compiler, "-shared", "-nostdlib", scratch / "object.o", "-lgcc", "-o", folder / _FILE])
    with open(folder / _FILE, "rb") as file:
        os.fsync(file.fileno())
    return folder


def _run(command: list[str | Path]) -> None:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_BUILD_SECONDS,
            env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} took over {_BUILD_SECONDS} s") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else done.stderr}")
