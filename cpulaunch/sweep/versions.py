"""Which code a run is made of: the files that its command names, and the user's own modules that those import."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cpulaunch.model import Target
from cpulaunch.sweep.template import Template

_MAX_FILES = 2000
_MAX_BYTES = 16 << 20  # of each
# Most JSON files on a command line are data or output.
_CODE = re.compile(r"(\.(py|ipynb|sh|bash|ya?ml|toml|gin|ini|cfg)|(conf|cfg|param)[^\n]{0,200}\.json)$")
_WORD = re.compile(r"[^\s=,;&|<>(){}\"']+")
_MODULE = re.compile(r"(?<!\S)-m\s*([\w.]+)")
# Not by `ast`: the script's Python may be newer than ours, and a notebook has its lines in quotes.
_IMPORT = re.compile(r"""(?:^|[;:"]|\\n)[ \t]*(?:from +([\w.]+) +)?import\b *(\([^()]*\)|(?:[\w., ]|\\\n)*)""", re.M)


class Version(NamedTuple):
    id: str
    files: Mapping[str, str]  # a digest for each path


class Code:
    """As it is on the disk when it is first asked for."""

    def __init__(self, target: Target, environ: Mapping[str, str]) -> None:
        self._target, self._python_path = target, environ.get("PYTHONPATH", "")
        self._versions: dict[tuple[str, ...], Version] = {}

    def version(self, command: Template) -> Version:
        python_path = dict(command.env).get("PYTHONPATH", self._python_path)
        words = [*self._target._replace(args=tuple(command.args)).words, *(value for _, value in command.env)]
        text = " ".join(words)
        paths = [*words, *(word.partition("=")[2] for word in words), *_WORD.findall(text)]
        key = (python_path, *_MODULE.findall(text), "", *filter(_CODE.search, paths))
        if key not in self._versions:
            files = self._files(paths, text, python_path)
            digest = hashlib.sha256(" ".join(sorted(files.values())).encode()).hexdigest()[:8]
            self._versions[key] = Version(digest, files)
        return self._versions[key]

    def _files(self, paths: Iterable[str], text: str, python_path: str) -> dict[str, str]:
        name, kind = self._target.name, self._target.kind
        folders = filter(None, (".", "src", *python_path.split(os.pathsep)))
        roots = [folder for folder in folders if not _holds_installed_packages(folder)]
        is_own = kind != "module" and not os.path.basename(name).startswith("python")
        queue = [name, os.path.join(name, "__main__.py")] * is_own + list(_named(paths, text, roots))
        roots += (os.path.dirname(os.path.realpath(path)) for path in queue if os.path.isfile(path))
        files: dict[str, str] = {}
        seen = set()
        for path in map(os.path.relpath, queue):
            if path in seen or len(files) == _MAX_FILES:
                continue
            seen.add(path)
            if not (source := _source(path)):
                continue
            files[path], folder = source.digest, os.path.dirname(os.path.realpath(path))
            if source.shell:
                words = _WORD.findall(source.shell)
                beside = (os.path.join(folder, word.partition("/")[2]) for word in words)  # as in $HERE/train.py
                queue += _named([*words, *beside], source.shell, roots)
            for module in source.imports:
                dots = len(module) - len(module.lstrip("."))
                places = [os.path.join(folder, *[".."] * (dots - 1))] if dots else dict.fromkeys([*roots, folder])
                queue += _module_files(module[dots:], places)
        return files


class _Source(NamedTuple):
    digest: str
    imports: frozenset[str]
    shell: str  # a wrapper's text


def _holds_installed_packages(folder: str) -> bool:
    return folder != "." and any(glob.iglob(os.path.join(glob.escape(folder), "*.dist-info")))


def _named(paths: Iterable[str], text: str, roots: Iterable[str]) -> Iterator[str]:
    yield from filter(_CODE.search, paths)
    for module in _MODULE.findall(text):
        yield from _module_files(f"{module}.__main__", roots)


def _module_files(module: str, roots: Iterable[str]) -> Iterator[str]:
    """With those of the packages above it."""
    for path in roots:
        for part in filter(None, module.split(".")):
            path = os.path.join(path, part)
            yield from (path + ".py", os.path.join(path, "__init__.py"))
            if not os.path.isdir(path):
                break


def _source(path: str) -> _Source | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return _read(os.path.abspath(path), (status.st_ino, status.st_size, status.st_ctime_ns))
    return None


@functools.lru_cache(2 * _MAX_FILES)
def _read(path: str, unchanged: object) -> _Source:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES)
    text, imports = data.decode("utf-8-sig", errors="replace"), set[str]()
    for package, names in _IMPORT.findall(text):
        joint = "." * bool(package.strip("."))
        imports.update(package + joint + name for name in re.findall(r"[\w.]+", names) or [""])
    is_shell = path.endswith((".sh", ".bash", ".pbs", ".slurm", ".sbatch")) or re.match(r"#!.*sh\b", text)
    return _Source(hashlib.sha256(data).hexdigest()[:16], frozenset(imports), text if is_shell else "")
