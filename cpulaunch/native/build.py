"""Compiles the native libraries. It runs as a wheel is built, so it needs only the standard library."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cpulaunch._hook.core import library

OLDEST_GCC = 8  # gcc 7 ignores `#pragma GCC unroll`, and builds kernels that are slower than torch's own
WIDTHS = {"baseline": ""}
if platform.machine() == "x86_64":
    WIDTHS |= {
        "avx2": "-mavx2 -mfma -mf16c -mtune=haswell",
        "avx512": "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c",
    }
# CFLAGS is not read: a cluster's -march=native or -ffast-math would break the library on other nodes.
FLAGS = "-std=gnu11 -O2 -Wall -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -pipe"
_ALLOCATOR = [
    "allocator.c",
    "allocator_objects.c",
]  # apart, since it is loaded before torch and its OpenMP


class BuildFailed(Exception):
    pass


def find_compiler() -> list[str]:
    """$CC, or else the first gcc on PATH that is new enough."""
    if platform.system() != "Linux":
        raise BuildFailed("it is for Linux")
    numbered = [f"gcc-{version}" for version in range(20, OLDEST_GCC - 1, -1)]
    for name in (os.environ.get("CC"), "gcc", f"{platform.machine()}-conda-linux-gnu-gcc", *numbered):
        command = shlex.split(name or "")
        if command and shutil.which(command[0]):
            macros = subprocess.run([*command, "-dM", "-E", "-xc", os.devnull], capture_output=True, text=True).stdout
            version = re.search(r"__GNUC__ (\d+)", macros)
            if version and int(version[1]) >= OLDEST_GCC and not re.search("__clang__|__INTEL_|__NVCOMPILER", macros):
                return command
    raise BuildFailed(f"there is no gcc {OLDEST_GCC} or newer on PATH; load one, or install conda-forge's gcc")


def build(folder: Path, widths: Mapping[str, str] = WIDTHS, compiler: Sequence[str] = ()) -> list[Path]:
    """Puts the libraries into `folder`: the kernels with each width's flags, and the allocator."""
    command, sources = [*(compiler or find_compiler()), *FLAGS.split()], library.sources()
    kernels = [name for name in sources if name.endswith(".c") and name not in _ALLOCATOR]
    recipes = {library.kernels_file(width): (kernels, f"-fopenmp {flags}") for width, flags in widths.items()}
    recipes["allocator.so"] = _ALLOCATOR, ""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:

        def compiled(target: str, name: str, flags: str) -> str:
            stamp = [f"-DSOURCES_DIGEST={library.digest(sources)}"] if name == "version.c" else []
            output = f"{scratch}/{target}.{name}.o"
            _run([*command, *flags.split(), *stamp, "-c", name, "-o", output])
            return output

        objects = {
            target: [pool.submit(compiled, target, name, flags) for name in names]
            for target, (names, flags) in recipes.items()
        }
        for target, parts in objects.items():
            # With no library linked, OpenMP is the one that torch loaded, and the file suits a node with another libc.
            _run(
                [
                    *command,
                    "-shared",
                    "-nostdlib",
                    *(part.result() for part in parts),
                    "-lgcc",
                    "-o",
                    f"{scratch}/{target}",
                ]
            )
        # Renamed, so that a running job keeps the file that it has mapped.
        return [Path(scratch, target).replace(folder / target) for target in recipes]


def _run(command: list[str]) -> None:
    done = subprocess.run(command, cwd=library.FOLDER, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise BuildFailed(f"{command[0]} failed: {done.stderr.strip()}")
