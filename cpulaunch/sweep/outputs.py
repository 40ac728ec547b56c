"""Keeps a new run out of the `{run}` paths of other sweeps, whose numbers start at 1 too."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator

from cpulaunch.errors import UserError, shown
from cpulaunch.sweep import claims
from cpulaunch.sweep.record import Record
from cpulaunch.sweep.spec import Sweep
from cpulaunch.sweep.template import Template

# Up to the folder or file that has the number in its name; once as one argument, and once inside a line of shell.
_PATHS = (r"^(?:[^/=]*=)?(.*?\{run\}[^/]*)", r"""([^\s=,:'"]*\{run\}[^\s=,:;'"/]*)""")


def _paths(sweep: Sweep, record: Record, run: int) -> Iterator[str]:
    """None once the run has started: what is there is then its own."""
    values = sweep.runs[run]
    if not (sweep.reuses_paths or "run" in values or record.has_started(run)):
        words = (*sweep.template.args, *(value for _, value in sweep.template.env))
        filled = Template(_with_the_number(words)).filled({**values, "run": str(run)})
        yield from map(os.path.expanduser, filled.args)


@functools.cache
def _with_the_number(words: tuple[str, ...]) -> list[str]:
    found = (path for word in words for pattern in _PATHS for path in re.findall(pattern, word, re.IGNORECASE))
    return list(dict.fromkeys(found))


def _is_in_use(path: str) -> bool:
    try:
        return bool(os.listdir(path))
    except OSError:
        return os.path.isfile(path)


def _refusal(path: str, run: int) -> UserError:
    fix = "write {run_dir} for a folder of its own, or add --reuse-paths if the script is meant to use it"
    return UserError(f"{shown(path, 200)} is in use, and the new run {run} could overwrite what exists there; {fix}")


def check(sweep: Sweep, record: Record) -> None:
    """Before any run starts. A script may add an ending to the path that it gets."""

    @functools.cache
    def listed(folder: str) -> dict[str, list[str]]:
        by_stem: dict[str, list[str]] = {}
        with contextlib.suppress(OSError):
            for name in os.listdir(folder or "."):
                for stem in {name, re.sub(r"(\.[A-Za-z]\w*)+$", "", name) if folder else name}:
                    by_stem.setdefault(stem, []).append(os.path.join(folder, name))
        return by_stem

    for run in sweep.to_do:
        for folder, name in map(os.path.split, _paths(sweep, record, run)):
            if path := next(filter(_is_in_use, listed(folder).get(name, ())), None):
                if os.path.exists(record.path):
                    record.refresh()  # another task may have started it just now
                if not record.has_started(run):
                    raise _refusal(path, run)


def reserve(sweep: Sweep, record: Record, run: int, stack: contextlib.ExitStack) -> None:
    """As the run starts. Another sweep's run may have the same path, and have written nothing yet."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    folder = os.path.join(state, "cpulaunch", "paths")
    for real, path in {os.path.realpath(path): path for path in _paths(sweep, record, run)}.items():
        if os.sep in path:  # anything else may well be a seed or a name
            with contextlib.suppress(OSError):  # some sites mount homes read-only
                os.makedirs(folder, exist_ok=True)
                claim = claims.take(os.path.join(folder, hashlib.sha256(os.fsencode(real)).hexdigest()[:20]))
                if claim is None:
                    raise _refusal(path, run)
                claim.keep_alive()
                stack.callback(claim.release)
        if _is_in_use(path):
            raise _refusal(path, run)
