"""Delivers cpulaunch._hook to the script's Python, and says where it does not arrive.

Python imports the hook's `sitecustomize` from PYTHONPATH. Where a job replaces that variable, cpulaunch.pth
still finds it in the environment that we are installed in, and a shim on PATH in any other.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from cpulaunch._hook import FEATURE_PREFIX, MARKER
from cpulaunch.console import say
from cpulaunch.model import Runtime
from cpulaunch.process.commands import which

HOOK_DIR = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_hook")
BOOT_DIR, SHIM_DIR = os.path.join(HOOK_DIR, "boot"), os.path.join(HOOK_DIR, "bin")
BOOT_VARIABLE = "CPULAUNCH_BOOT"  # cpulaunch.pth reads it

_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")
_SCRIPT_BYTES, _MOST_FLAGS = 1 << 20, 32
_LOSSES = {
    "fast": "accelerations",
    "whole_model": "--bf16, --compile or --ipex",
    "split": "--split",
    "loader": "loader overrides",
    "walltime": "a safe stop at the walltime",
    "telemetry": "step counts",
    "rank_checks": "rank checks",
    "memory": "kept memory",
    "placement": "worker placement",
}


def hook_variable(feature: str, config: object) -> dict[str, str]:
    return {FEATURE_PREFIX + feature.upper(): json.dumps(config, separators=(",", ":"))}


def hook_variables(features: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` so that any Python installs these features."""
    variables = {"PYTHONPATH": _prepended(BOOT_DIR, environ.get("PYTHONPATH")), BOOT_VARIABLE: BOOT_DIR}
    for feature, config in features.items():
        variables.update(hook_variable(feature, config))
    return variables


def _prepended(folder: str, paths: str | None) -> str:
    return os.pathsep.join([folder, *(path for path in paths.split(os.pathsep) if path != folder)]) if paths else folder


def has_pth_file(runtime: Runtime) -> bool:
    return any(os.path.exists(os.path.join(folder, "cpulaunch.pth")) for folder in runtime.site_dirs)


def route_variables(
    command: Sequence[str], python: str, runtime: Runtime, environ: Mapping[str, str]
) -> dict[str, str]:
    """What else a wrapper needs to pass the hook on. The shim changes `which python`, so it is there only if needed."""
    text = wrapper_text(command)
    if os.name == "nt" or "PYTHONPATH" not in text or re.search(r"dirname.*(which|command -v) python", text):
        return {}
    on_path = [path for name in ("python", "python3") if (path := which(name, environ))]
    served = has_pth_file(runtime) and all(os.path.dirname(path) == os.path.dirname(python) for path in on_path)
    return {} if served or not on_path else {"PATH": _prepended(SHIM_DIR, environ.get("PATH"))}


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def wrapper_text(command: Sequence[str]) -> str:
    """A command that is not Python, and the lines of a script that it begins with, without their comments."""
    if _is_python(command[0]):
        return ""
    lines = [" ".join(command)]
    for path in filter(os.path.isfile, command[:3]):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if b"\0" not in (data := file.read(_SCRIPT_BYTES)) and not path.endswith(".py"):
                lines += os.fsdecode(data).replace("\\\n", " ").splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith("#"))


def losses(features: Iterable[str]) -> str:
    """What a job goes without, where these features of the hook are not loaded."""
    present = set(features)
    return ", ".join(text for feature, text in _LOSSES.items() if feature in present) or "its adjustments"


def _isolating_flag(command: Sequence[str]) -> str | None:
    argv = iter(command[1:])
    for word in argv:
        if not (flags := re.fullmatch(r"-([^-cmWX]*)(.?)(.*)", word)) or word in ("-", "--"):
            break
        if found := re.search("[IES]", flags[1]):
            return "-" + found[0]
        if flags[2] in ("c", "m"):
            break
        if word == "--check-hash-based-pycs" or (flags[2] in ("W", "X") and not flags[3]):
            next(argv, None)
    return None


def report_where_lost(command: Sequence[str], environ: Mapping[str, str]) -> None:
    """One line if the job's Python runs without the hook. Behind a wrapper, only the running job can show that."""
    lost = losses(name[len(FEATURE_PREFIX) :].lower() for name in environ if name.startswith(FEATURE_PREFIX))
    wrapper = wrapper_text(command).split()
    argv = wrapper or command
    pythons = (argv[at : at + _MOST_FLAGS] for at in range(len(wrapper) or 1) if _is_python(argv[at]))
    if flag := next(filter(None, map(_isolating_flag, pythons)), None):
        say(f"python {flag} does not load the hook, so it runs without {lost}; drop {flag}")
    elif wrapper and sys.platform == "linux" and (job := os.getpid()) != 1:  # process 1 would adopt the helper
        with contextlib.suppress(OSError):
            if child := os.fork():
                os.waitpid(child, 0)
                return
            try:
                if not os.fork():
                    _follow(job, lost)
            finally:
                os._exit(0)


def _follow(job: int, lost: str) -> None:
    """In a detached helper that ends with the job: looks for a process that has loaded torch without the hook."""
    import select
    import time

    from cpulaunch.process import tree

    os.setsid()
    tree.rename("cpulaunch-check")
    os.chdir("/")
    os.closerange(0, 2)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    ended: list[int] = []
    with contextlib.suppress(OSError, AttributeError):  # before Linux 5.3
        ended = [os.pidfd_open(job)]
    hooked: set[int] = set()
    started = due = time.monotonic()
    while job not in hooked and tree.parent(job) is not None and not select.select(ended, [], [], 0.25)[0]:
        if (now := time.monotonic()) < due:
            continue
        due = now + min((now - started) / 100, 10)
        for pid in (job, *tree.descendants(job, sparing=hooked)):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as file:
                maps = file.read()
                if MARKER in maps:
                    hooked.add(pid)
                elif "/libtorch_python" in maps:
                    say(
                        f"the hook has not reached process {pid}, which runs without {lost}; keep PYTHONPATH "
                        "(PYTHONPATH=$PYTHONPATH:.), avoid python -I and env -i, or start that python with cpulaunch"
                    )
                    return
