"""The caches that trials may really write to, since each would otherwise pay for downloads and builds again."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping

from cpulaunch.files import cache_folder
from cpulaunch.probe.root import is_under

INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
BUILD_VARIABLES = (INDUCTOR, "TORCH_EXTENSIONS_DIR")  # A compiler writes there, not Python.
_OWN_NAME = re.compile(r"\.?(hub|hf|hf.home|huggingface|cpulaunch|.*inductor.*|torch.extensions|(.*[-_.])?cache)", re.I)
_OWN_PARENT = re.compile(r"\.cache|\.?huggingface|hf|hf.home|hf.cache", re.I)


def own_cache(environ: Mapping[str, str]) -> str:
    return os.path.realpath(cache_folder(environ))


def _candidates(environ: Mapping[str, str]) -> Iterator[str]:
    home = os.path.dirname(cache_folder(environ))
    yield from (f"{home}/{name}" for name in ("huggingface", "torch/hub", "torch_extensions", "matplotlib"))
    yield from (environ[name] for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", *BUILD_VARIABLES) if environ.get(name))
    for name, parts in ("HF_HOME", ("hub", "datasets", "modules", "xet")), ("TORCH_HOME", ("hub",)):
        yield from (os.path.join(environ[name], part) for part in parts if environ.get(name))
    with contextlib.suppress(KeyError, OSError):
        yield os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    yield own_cache(environ)


def _is_only_a_cache(folder: str) -> bool:
    """A variable may as well name all of the user's scratch space. So the name must say so, or it must be empty."""
    parent, name = os.path.split(folder)
    if _OWN_NAME.fullmatch(name) or _OWN_PARENT.fullmatch(os.path.basename(parent)):
        return True
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:
        return not os.path.lexists(folder)


def real_caches(environ: Mapping[str, str], in_use: Collection[str]) -> tuple[str, ...]:
    """`in_use` are the job's own folders. A cache that holds one of them is protected like any other folder."""
    folders = dict.fromkeys(os.path.realpath(os.path.expanduser(folder)) for folder in _candidates(environ))
    apart = (folder for folder in folders if not any(is_under(path, folder) for path in in_use))
    return tuple(filter(_is_only_a_cache, apart))
