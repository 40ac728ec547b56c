"""Checks the C code in the ways that the tests alone do not. Every build treats a warning as an error.

    python scripts/check_native.py [widths] [sanitizer] [lanes] [aarch64]

widths     builds what a wheel holds
sanitizer  runs the kernels' tests under AddressSanitizer
lanes      runs them with AVX-512's 16 lanes, emulated, on a processor without it
aarch64    cross-builds, and runs a few kernels under qemu; needs gcc-aarch64-linux-gnu and qemu-user
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cpulaunch._hook.core.library import FOLDER
from cpulaunch.native.build import WIDTHS, build, find_compiler

ROOT = Path(__file__).resolve().parent.parent
STRICT = [*find_compiler(), "-Werror"]


def kernel_tests(library, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-n2", "--capture=sys", "-m", "kernels", "tests/hook/fast"]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "TEST_LIBRARY": str(library), **variables}, check=True)


def widths(folder):
    build(folder, compiler=STRICT)


def sanitizer(folder):
    def found(name):
        return subprocess.check_output([*STRICT, f"-print-file-name={name}"], text=True).strip()

    library = build(folder, {"asan": f"{WIDTHS.get('avx2', '')} -fsanitize=address -g1"}, STRICT)[0]
    # It wraps C++'s `throw`, and so must find libstdc++ at once. Python and torch free little at their exit.
    kernel_tests(library, LD_PRELOAD=f"{found('libasan.so')} {found('libstdc++.so')}", ASAN_OPTIONS="detect_leaks=0")


def lanes(folder):
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        kernel_tests(build(folder, {"lanes": f"{WIDTHS.get('avx2', '')} -DEMULATE_16_LANES -Wno-psabi"}, STRICT)[0])


def aarch64(folder):
    compiler = ["aarch64-linux-gnu-gcc", "-Wall", "-Werror"]
    library, program = build(folder, {"baseline": ""}, compiler)[0], folder / "few_kernels"
    linking = ["-fopenmp", "-rdynamic", "-Wl,--no-as-needed,--allow-shlib-undefined", "-lgomp", "-lm", "-o", program]
    subprocess.run([*compiler, "-I", FOLDER, ROOT / "tests/native/few_kernels.c", library, *linking], check=True)
    subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program], check=True)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (widths, sanitizer, lanes, aarch64)}
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](Path(scratch))
        print(f"{name}: ok", flush=True)
