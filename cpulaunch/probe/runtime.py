"""Finds what is installed for the script's Python: torch's OpenMP, allocators and numactl."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Collection, Mapping

from cpulaunch.model import Runtime
from cpulaunch.probe.cache import remembered
from cpulaunch.probe.programs import which
from cpulaunch.probe.root import Root
from cpulaunch.probe.tempdir import temp_dirs

_LIBRARY_STEMS = {
    "jemalloc": ("libjemalloc",),
    "tcmalloc": ("libtcmalloc_minimal", "libtcmalloc"),
    "mimalloc": ("libmimalloc",),
    "intel": ("libiomp5",),
    "llvm": ("libomp",),
    "gnu": ("libgomp",),
}
LIBRARIES = tuple(_LIBRARY_STEMS)
_DESCRIBE = "import json, sys; print(); print(json.dumps([sys.prefix, sys.path]))"


def _output(argv: list[str], environ: Mapping[str, str]) -> tuple[str, str] | None:
    """stdout and stderr of a command that succeeds."""
    import subprocess

    try:
        done = subprocess.run(
            argv,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else (done.stdout, done.stderr)


def _describe(python: str, environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """The prefix and import path of a Python."""

    def ask() -> object:
        try:
            return json.loads((_output([python, "-c", _DESCRIBE], environ) or ("",))[0].splitlines()[-1])
        except (ValueError, IndexError):
            return None

    if python == sys.executable:
        return sys.prefix, sys.path
    # What a shim starts depends on more than the file.
    shim = f"{os.sep}shims{os.sep}" in python
    found = ask() if shim else remembered(environ, f"paths {environ.get('PYTHONPATH')}", [python], ask)
    prefix, paths = found if isinstance(found, list) else (os.path.dirname(os.path.dirname(python)), [])
    return prefix, paths


def _library_folders(prefix: str, environ: Mapping[str, str]) -> list[str]:
    own = [prefix, environ.get("VIRTUAL_ENV"), environ.get("CONDA_PREFIX")]
    multiarch = f"/usr/lib/{os.uname().machine.replace('ppc64le', 'powerpc64le')}-linux-gnu"
    llvm = sorted((name for name in Root().names("/usr/lib") if name.startswith("llvm")), reverse=True)
    return [
        *(os.path.join(folder, "lib") for folder in own if folder),
        *(folder for folder in environ.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(folder)),
        os.path.expanduser("~/.local/lib"),
        *("/usr/local/lib", "/usr/local/lib64", multiarch, "/usr/lib64", "/usr/lib"),
        *(f"/usr/lib/{name}/lib" for name in llvm),
    ]


def _candidates(name: str, folders: list[str]) -> list[str]:
    # Distributions ship only versioned names unless the -dev package is installed.
    paths = (
        f"{folder}/{stem}.so{version}"
        for folder in dict.fromkeys(folders)
        if os.path.isdir(folder)
        for stem in _LIBRARY_STEMS[name]
        for version in ("", ".5", ".4", ".3", ".2", ".1")
    )
    return [path for path in paths if os.path.isfile(path)]


def _loads(library: str, python: str, environ: Mapping[str, str]) -> bool:
    """A library can exist and still crash: another page size, or another allocator already there."""
    preload = ":".join(filter(None, [environ.get("LD_PRELOAD"), library]))

    def ask() -> bool | None:
        check = "import os, sys; sys.exit(os.path.realpath(sys.argv[1]) not in open('/proc/self/maps').read())"
        done = _output([python, "-S", "-c", check, library], {**environ, "LD_PRELOAD": preload})
        return True if done else None  # a failure may pass, so it is tried again next time

    return bool(remembered(environ, f"loads {preload}", [library, python], ask))


def openmp_family(path: str) -> str | None:
    """Which OpenMP runtime a library is, by name."""
    found = re.match(r"lib(gomp|iomp5|omp)\b", os.path.basename(path).replace("iomp5md", "iomp5"))
    return {"gomp": "gnu", "iomp5": "intel", "omp": "llvm"}[found[1]] if found else None


def _torch_openmp(site: str | None, prefix: str) -> str:
    """Wheels bundle their runtime. conda's torch uses the environment's, where libgomp may be LLVM's."""
    for folder in [f"{site}/torch/lib", f"{site}/torch.libs"] if site else []:
        for name in Root().names(folder):
            if family := openmp_family(name):
                return family
    if os.path.isdir(f"{prefix}/conda-meta"):
        for name in ("libiomp5.so", "libgomp.so.1"):
            if os.path.exists(f"{prefix}/lib/{name}"):
                return openmp_family(os.path.realpath(f"{prefix}/lib/{name}")) or "gnu"
    return "gnu"


def _glibc_version() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2])) or None
    except (OSError, ValueError):
        return None


def read_runtime(root: Root, python: str, environ: Mapping[str, str], wanted: Collection[str]) -> Runtime:
    """Looks only for the `wanted` libraries, since trying one costs a process start."""
    prefix, paths = _describe(python, environ)
    site = next((path for path in paths if path and os.path.isfile(f"{path}/torch/version.py")), None)
    version = re.search(r"__version__ = ['\"](.+?)['\"]", Root().text(f"{site}/torch/version.py") or "")
    runtime = Runtime(
        _torch_openmp(site, prefix), torch_version=version[1] if version else None, site_dirs=tuple(paths)
    )
    if not sys.platform.startswith("linux"):
        return runtime
    libraries, broken = {}, {}
    for name in wanted:
        candidates = _candidates(name, _library_folders(prefix, environ))
        if working := next((path for path in candidates if _loads(path, python, environ)), None):
            libraries[name] = working
        elif candidates:
            broken[name] = candidates[0]
    mode = re.search(r"\[(\w+)\]", root.text("/sys/kernel/mm/transparent_hugepage/enabled") or "")
    network_tmp, local_tmp = temp_dirs(root, environ)
    return runtime._replace(
        libraries=libraries,
        broken=broken,
        numactl=which("numactl", environ),
        glibc=_glibc_version(),
        huge_pages=mode[1] if mode else "never",
        network_tmp=network_tmp,
        local_tmp=local_tmp,
    )
