"""Keeps files safe beyond the hook: a look at wrappers, stand-in commands, and a check afterwards."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text
from cpulaunch.launch.hooks import BOOT_DIR
from cpulaunch.model import Target
from cpulaunch.trials.processes import STAND_IN

NOTICE = (
    "trials run your real script with CPULAUNCH_TRIAL=1, and what it writes from Python is thrown away. "
    "Not caught: a shell's > and >>, programs other than rm, mv, cp and tee, native libraries such as LMDB, "
    "and the network (uploads, job submissions)."
)
STAND_INS = ("rm", "mv", "cp", "tee", "mkdir")
FILES_WATCHED = 5000
_REDIRECTION = re.compile(r"""(?<![-=<>])>[>|&]?\s*((?:"[^"]*"|'[^']*'|[^\s;&|()<>"'])+)""")
_ASSIGNMENT = re.compile(r"""(?:^|[\s;])(\w+)=((?:"[^"]*"|'[^']*'|[^\s;"'])*)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")


def shared_caches(environ: Mapping[str, str]) -> list[str]:
    """Downloads and compiled kernels are no checkpoints, and every trial would pay for them again."""
    import getpass
    import tempfile

    home = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [
        os.path.join(home, name) for name in ("huggingface", "torch", "torch_extensions", "matplotlib", "cpulaunch")
    ]
    named = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    folders += [environ[name] for name in named if environ.get(name)]
    for name, parts in ("HF_HOME", ("hub", "datasets", "modules", "xet")), ("TORCH_HOME", ("hub",)):
        folders += [os.path.join(environ[name], part) for part in parts if environ.get(name)]
    with contextlib.suppress(KeyError, OSError):
        folders.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return folders


def _expand(word: str, variables: Mapping[str, str]) -> str:
    text = _VARIABLE.sub(lambda found: variables.get(found[1] or found[3]) or found[2] or found[0], word)
    return os.path.expanduser(text.replace('"', "").replace("'", ""))


def check_wrapper(target: Target, environ: Mapping[str, str], writable: Sequence[str]) -> list[str]:
    """Refuse a wrapper that would harm a file or shed the hook; return warnings for what may."""
    if target.kind == "shell":
        source, text = target.name, read_text(target.name, "wrapper")
    elif os.path.basename(target.name) in ("bash", "sh", "zsh", "dash") and target.args:
        first = next((word for word in target.args if not word.startswith("-")), "")
        source, text = (first, read_text(first, "wrapper")) if os.path.isfile(first) else (target.name, first)
    else:
        return []
    aware = "CPULAUNCH_TRIAL" in text
    variables = {**environ, **{str(number): word for number, word in enumerate(target.args, 1)}}
    warnings = []
    for number, line in enumerate(text.split("\n"), 1):
        line = re.sub(r"(^|\s)#.*", "", line[:2000])
        for name, value in _ASSIGNMENT.findall(line):
            if name == "PYTHONPATH" and "PYTHONPATH" not in value:
                raise UserError(
                    f"{source}:{number} replaces PYTHONPATH, which a trial needs to protect your files; "
                    f"write PYTHONPATH={value[:60]}:$PYTHONPATH"
                )
            variables[name] = _expand(value, variables)
        for word in [] if aware else _REDIRECTION.findall(line):
            path = _expand(word, variables)
            allowed = (os.path.realpath(path) + "/").startswith(tuple(folder + "/" for folder in writable))
            if allowed or re.fullmatch(r"\d+|-|/dev/(?!shm).*", path):
                continue
            if os.path.isfile(path):
                raise UserError(
                    f"{source}:{number} writes to {shown(path)}, which a trial cannot protect; "
                    f"skip that where $CPULAUNCH_TRIAL is set, or pass --writable {shlex.quote(path)}"
                )
            warnings.append(f"{source}:{number}: every trial really writes to {shown(word)}")
    return warnings


def write_stand_ins(folder: str, config: Mapping[str, object]) -> None:
    root = os.path.dirname(os.path.dirname(os.path.dirname(BOOT_DIR)))
    code = f"import sys; sys.path.append({root!r}); from {STAND_IN} import main; del sys.argv[0]; "
    code += f"main({json.dumps(config)!r})"
    script = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", code])} "$0" "$@"\n'
    os.mkdir(folder)
    for name in STAND_INS:
        with open(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(os.fsencode(script))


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
    allowed = tuple(path + "/" for path in writable)
    changed = (name for name in names if before.get(name) != after.get(name))
    return sorted(os.path.relpath(name, folder) for name in changed if not (name + "/").startswith(allowed))
