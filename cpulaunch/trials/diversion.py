"""Sets up the hook's diversion of Python's writes, for folders that have no overlay mount."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence

import cpulaunch
from cpulaunch.launch.hooks import hook_variable

_MOST_LINKS = 5000


def variables(
    folder: str, real: Sequence[str], overlaid: Sequence[str], mounted: bool, environ: Mapping[str, str]
) -> dict[str, str]:
    """Those that turn it on in a trial with this folder. Nothing is diverted from `real` and `overlaid` paths."""
    config = {"folder": folder, "unprotected": list(real), "overlaid": list(overlaid), "mounted": mounted}
    code = f"import sys; sys.path.append({os.path.dirname(cpulaunch.__path__[0])!r}); "
    code += f"from cpulaunch._hook.trial.diversion import mkdir; mkdir({json.dumps(config)!r}, sys.argv[1:])"
    # The commonest wrapper is `set -e; mkdir -p out; python train.py | tee out/log`.
    commands = {"mkdir": f'{shlex.join([sys.executable, "-I", "-S", "-c", code])} "$@"', "tee": "cat"}
    os.mkdir(f"{folder}/bin")
    for name, command in commands.items():
        with open(os.open(f"{folder}/bin/{name}", os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(os.fsencode(f"#!/bin/sh\nexec {command}\n"))
    path = os.pathsep.join([f"{folder}/bin", environ.get("PATH", os.defpath)])
    return {**hook_variable("diversion", config), "PATH": path}


def private_temp_dir(folder: str, temp: str) -> str:
    """Temporary files must be real, for sockets and compilers. Links lead to the data that a job has staged."""
    with contextlib.suppress(OSError), os.scandir(temp) as entries:
        for entry in itertools.islice(entries, _MOST_LINKS):
            os.symlink(os.path.abspath(entry.path), f"{folder}/tmp/{entry.name}")
    return f"{folder}/tmp"
