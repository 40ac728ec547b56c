"""Finds what the script's Python has: torch's OpenMP, allocators, numactl and a usable temp dir."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cpulaunch._hook.defaults.tensor_allocator import LIBRARY
from cpulaunch.files import cache_folder, write_atomically
from cpulaunch.libraries import LIBRARIES, openmp_vendor
from cpulaunch.model import Runtime
from cpulaunch.probe.root import Root, mount_of, read_mounts
from cpulaunch.process.commands import CommandFailed, run, which

_PYTHON_SECONDS = 20
_DESCRIBE = "import json, sys; print(); print(json.dumps([sys.prefix, sys.path]))"


_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "panfs", "afs", "wekafs", "fuse.")
# A socket's path has 108 bytes, and multiprocessing adds /pymp-XXXXXXXX/listener-XXXXXXXX.
_LONGEST = 108 - 33
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS")


def _describe(python: str, environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """The prefix and import path of a Python."""

    def ask() -> object:
        try:
            return json.loads(run([python, "-c", _DESCRIBE], environ, timeout=_PYTHON_SECONDS).splitlines()[-1])
        except (CommandFailed, ValueError, IndexError):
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
        for stem in LIBRARIES[name].stems
        for version in ("", ".5", ".4", ".3", ".2", ".1")
    )
    return [path for path in paths if os.path.isfile(path)]


def _loads(library: str, python: str, environ: Mapping[str, str]) -> bool:
    """A library can exist and still crash: another page size, or another allocator already there."""
    preload = ":".join(filter(None, [environ.get("LD_PRELOAD"), library]))

    def ask() -> bool | None:
        check = "import os, sys; sys.exit(os.path.realpath(sys.argv[1]) not in open('/proc/self/maps').read())"
        try:
            run([python, "-S", "-c", check, library], {**environ, "LD_PRELOAD": preload}, timeout=_PYTHON_SECONDS)
        except CommandFailed:
            return None  # a failure may pass, so it is tried again next time
        return True

    return bool(remembered(environ, f"loads {preload}", [library, python], ask))


def _torch_openmp(site: str | None, prefix: str) -> str:
    """Wheels bundle their runtime. conda's torch uses the environment's, where libgomp may be LLVM's."""
    for folder in [f"{site}/torch/lib", f"{site}/torch.libs"] if site else []:
        for name in Root().names(folder):
            if vendor := openmp_vendor(name):
                return vendor
    if os.path.isdir(f"{prefix}/conda-meta"):
        for name in ("libiomp5.so", "libgomp.so.1"):
            if os.path.exists(f"{prefix}/lib/{name}"):
                return openmp_vendor(os.path.realpath(f"{prefix}/lib/{name}")) or "gnu"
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
        tensor_allocator=os.path.exists(LIBRARY),
        numactl=which("numactl", environ),
        glibc=_glibc_version(),
        huge_pages=mode[1] if mode else "never",
        network_tmp=network_tmp,
        local_tmp=local_tmp,
    )


def _stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except OSError:
        return path
    return f"{path}:{found.st_mtime_ns}:{found.st_size}"


def remembered(environ: Mapping[str, str], question: str, files: Sequence[str], ask: Callable[[], Any]) -> Any:
    """The JSON value of `ask()`. None is never kept. A cache that cannot be used only costs time."""
    # A home is shared by a cluster's nodes, whose kernels and page sizes may differ.
    kernel = os.uname()[2:] if hasattr(os, "uname") else ()
    key = "\n".join([question, *kernel, *map(_stamp, files)])
    path = os.path.join(cache_folder(environ), f"probe-{zlib.crc32(os.fsencode(key)):08x}.json")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path, encoding="utf-8") as file:
        return json.load(file)[key]
    answer = ask()
    if answer is not None:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, json.dumps({key: answer}))
    return answer


def temp_dirs(root: Root, environ: Mapping[str, str]) -> tuple[str | None, str | None]:
    """The temp dir if it is unfit (on the network, or too long), and then a fit one if there is any."""
    mounts = read_mounts(root)

    def writable(folder: str) -> bool:
        return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)

    def fit(folder: str) -> bool:
        mount = mount_of(os.path.realpath(folder), mounts)
        on_network = mount and mount.kind.startswith(_NETWORK) and mount.kind != "fuse.fuse-overlayfs"
        return not on_network and len(os.fsencode(os.path.abspath(folder))) <= _LONGEST

    named = [environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP")]
    current = next(filter(writable, [*named, "/tmp"]), None)
    if current is None or fit(current):
        return None, None
    others = [*(environ.get(name, "") for name in _SCRATCH_VARIABLES), "/tmp", "/var/tmp", "/dev/shm"]
    return current, next((folder for folder in others if writable(folder) and fit(folder)), None)
