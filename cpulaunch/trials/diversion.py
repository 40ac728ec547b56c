"""For hosts without an overlay mount: sets up the hook's diversion, and looks for writes that get around it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import cpulaunch
from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text
from cpulaunch.launch.hooks import hook_variable
from cpulaunch.model import Target
from cpulaunch.probe.root import is_under

COMMANDS = ("rm", "mv", "cp", "tee", "mkdir")
FILES_WATCHED = 5000
_REDIRECTION = re.compile(r"""(?<![-=<>])>[>|&]?\s*((?:"[^"]*"|'[^']*'|[^\s;&|()<>"'])+)""")
_ASSIGNMENT = re.compile(r"""(?:^|[\s;])(\w+)=((?:"[^"]*"|'[^']*'|[^\s;"'])*)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")


def variables(folder: str, unprotected: Sequence[str], restricted: bool, environ: Mapping[str, str]) -> dict[str, str]:
    """Those that turn the diversion on in a trial with this folder."""
    config = {"folder": folder, "unprotected": list(unprotected), "restricted": restricted}
    code = f"import sys; sys.path.append({os.path.dirname(cpulaunch.__path__[0])!r}); del sys.argv[0]; "
    code += f"from cpulaunch._hook.trial.diversion.commands import main; main({json.dumps(config)!r})"
    script = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", code])} "$0" "$@"\n'
    os.mkdir(f"{folder}/bin")
    for name in COMMANDS:
        with open(os.open(f"{folder}/bin/{name}", os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(os.fsencode(script))
    # Temporary files must be real, for sockets and compilers. Links lead to the data that a job has staged.
    with contextlib.suppress(OSError), os.scandir(environ.get("TMPDIR") or tempfile.gettempdir()) as entries:
        for entry in itertools.islice(entries, FILES_WATCHED):
            os.symlink(os.path.abspath(entry.path), f"{folder}/tmp/{entry.name}")
    path = os.pathsep.join([f"{folder}/bin", environ.get("PATH", os.defpath)])
    return {**hook_variable("diversion", config), "PATH": path, "TMPDIR": f"{folder}/tmp"}


def _expand(word: str, known: Mapping[str, str]) -> str:
    text = _VARIABLE.sub(lambda found: known.get(found[1] or found[3]) or found[2] or found[0], word)
    return os.path.expanduser(text.replace('"', "").replace("'", ""))


def check_wrapper(target: Target, environ: Mapping[str, str], writable: Sequence[str]) -> list[str]:
    """Refuses a wrapper that redirects into an existing file, and returns warnings for new ones."""
    if target.kind == "shell":
        source, text = target.name, read_text(target.name, "wrapper")
    elif os.path.basename(target.name) in ("bash", "sh", "zsh", "dash") and target.args:
        first = next((word for word in target.args if not word.startswith("-")), "")
        source, text = (first, read_text(first, "wrapper")) if os.path.isfile(first) else (target.name, first)
    else:
        return []
    aware = "CPULAUNCH_TRIAL" in text
    known = {**environ, **{str(number): word for number, word in enumerate(target.args, 1)}}
    warnings = []
    for number, line in enumerate(text.split("\n"), 1):
        line = re.sub(r"(^|\s)#.*", "", line[:2000])
        for name, value in _ASSIGNMENT.findall(line):
            known[name] = _expand(value, known)
        for word in [] if aware else _REDIRECTION.findall(line):
            path = _expand(word, known)
            allowed = any(is_under(os.path.realpath(path), folder) for folder in writable)
            if allowed or re.fullmatch(r"\d+|-|/dev/(?!shm).*", path):
                continue
            if os.path.isfile(path):
                raise UserError(
                    f"{source}:{number} writes to {shown(path)}, which this host cannot protect; "
                    "skip that where $CPULAUNCH_TRIAL is set"
                )
            warnings.append(f"{source}:{number}: every trial really writes to {shown(word)}")
    return warnings


def _files_under(folder: str) -> Iterator[tuple[str, tuple[int, int]]]:
    pending = deque([folder])
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in ("__pycache__", ".git"):
                        pending.append(entry.path)
                    yield entry.path, (0, 0)
                else:
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, (status.st_size, status.st_mtime_ns)


def snapshot(folder: str) -> dict[str, tuple[int, int]]:
    """Size and time of the files nearest the top."""
    files = (pair for pair in _files_under(folder) if "__pycache__" not in pair[0])
    return dict(itertools.islice(files, FILES_WATCHED))


def changes_since(before: Mapping[str, tuple[int, int]], folder: str, writable: Sequence[str]) -> list[str]:
    after = snapshot(folder)
    whole = max(len(before), len(after)) < FILES_WATCHED
    names = {*before, *after} if whole else set(before) & set(after)
    changed = (name for name in names if before.get(name) != after.get(name))
    return sorted(os.path.relpath(name, folder) for name in changed if not any(is_under(name, w) for w in writable))
