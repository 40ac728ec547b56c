"""Installs ipykernel's own description of a Jupyter kernel, with cpulaunch in front of its command."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping
from typing import Any

from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text, write_atomically
from cpulaunch.launch.target import choose_python, own_command
from cpulaunch.process import commands
from cpulaunch.settings import NODE_SETTINGS, OPTIONS, Settings, to_flags

_NOT_FOR_A_KERNEL = {"ddp", "instances", "cores_per_rank", "only_rank", "role", "requeue", *NODE_SETTINGS}
_MARK = "cpulaunch"  # in the metadata of the kernels that we may replace
_QUERY_SECONDS = 120  # imports are slow on a network file system
_QUERY = """
import json
from ipykernel import kernelspec
from jupyter_core.paths import jupyter_data_dir
print(json.dumps([kernelspec.get_kernel_dict(), str(kernelspec.RESOURCES), jupyter_data_dir()]))
"""


def install(settings: Mapping[str, Any], name: str | None, title: str | None, prefix: str | None) -> tuple[str, str]:
    """Returns its folder and its title."""
    for refused in _NOT_FOR_A_KERNEL.intersection(Settings(**settings).changed()):
        raise UserError(f"{OPTIONS[refused].flag} does not apply to a kernel, which is one process; leave it out")
    python = choose_python(settings.get("python"), os.environ)
    # The values of --env may be secrets.
    named = to_flags({key: value for key, value in settings.items() if key not in ("env", "python", "quiet")})
    if name is None:
        name = "-".join(["cpulaunch", *re.findall(r"[A-Za-z0-9]+", " ".join(named))])[:100]
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}", name):
        raise UserError(f"--name: {shown(name)} cannot be a kernel's name; use letters, digits, dots and dashes")
    try:
        answer = commands.run([python, "-c", _QUERY], os.environ, timeout=_QUERY_SECONDS)
        spec, logos, data = json.loads(answer.strip().rpartition("\n")[2])
    except (commands.CommandFailed, ValueError):
        raise UserError(f"{python} cannot import ipykernel; run `{python} -m pip install ipykernel`") from None
    folder = os.path.join(data if prefix is None else os.path.join(prefix, "share", "jupyter"), "kernels", name.lower())
    path = os.path.join(folder, "kernel.json")
    if os.path.exists(path) and f'"{_MARK}": true' not in read_text(path, "kernel"):
        raise UserError(f"{shown(folder, 200)} is a kernel that cpulaunch did not install; choose another --name")
    flags = {**settings, "python": python}
    if os.path.isfile(flags.get("profile") or ""):
        flags["profile"] = os.path.abspath(flags["profile"])  # a kernel starts in its notebook's folder
    spec["argv"] = [*own_command(), "run", *to_flags(flags), *spec["argv"][spec["argv"].index("-m") :]]
    spec["display_name"] = title or f"Python ({' '.join(['cpulaunch', *named])})"
    spec.setdefault("metadata", {})[_MARK] = True
    os.makedirs(folder, exist_ok=True)
    for logo in os.listdir(logos):
        if logo.startswith("logo"):
            shutil.copyfile(os.path.join(logos, logo), os.path.join(folder, logo))
    write_atomically(path, json.dumps(spec, indent=1) + "\n")
    return folder, spec["display_name"]
