"""Works out what the user named, and which Python runs it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from cpulaunch.errors import CANNOT_EXECUTE, UserError, nearest, shown
from cpulaunch.model import Target
from cpulaunch.process.commands import which

_SHELL_ENDINGS = (".sh", ".bash", ".pbs", ".slurm", ".sbatch")
_RUN_NOTEBOOK = os.path.join(os.path.dirname(__file__), "run_notebook.py")


def resolve_target(words: Sequence[str], environ: Mapping[str, str], no_python: bool = False) -> Target:
    if words[0] == "-m":
        if len(words) < 2:
            raise UserError("-m needs a module; name one, like -m package.train")
        return Target("module", words[1], tuple(words[2:]))
    name, args = words[0], tuple(words[1:])
    if os.path.isdir(name):
        if os.path.exists(os.path.join(name, "__main__.py")) and not no_python:
            return Target("script", name, args)
    elif os.path.exists(name) or name == "-":
        return Target(_kind_of_file(name, no_python), name, args)
    if name and os.sep not in name and which(name, environ):
        return Target("executable", name, args)
    raise UserError(_missing(name))


def _missing(name: str) -> str:
    if os.path.isdir(name):
        return f"{shown(name)} is a folder without __main__.py; name the script in it"
    folder, base = os.path.split(name)
    try:
        close = nearest(base, os.listdir(folder or "."))
    except OSError:
        close = None
    fix = f"did you mean {os.path.join(folder, close)!r}?" if close else "check the path, or use -m for a module"
    return f"no such script or program: {shown(name, 200)}; {fix}"


def _shebang(path: str) -> list[str]:
    with open(path, "rb") as file:
        line = file.readline(256).removeprefix(b"\xef\xbb\xbf")
    return os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []


def _kind_of_file(path: str, no_python: bool) -> str:
    if not os.path.isfile(path):
        return "script"  # stdin or a pipe, which a look at the first line would consume
    executable = os.access(path, os.X_OK)
    if not os.access(path, os.R_OK) and not executable:
        raise UserError(f"{shown(path, 200)} is not readable; chmod +r it", CANNOT_EXECUTE)
    if path.lower().endswith((".py", ".pyc", ".pyz", ".pyw", ".ipynb")) and not no_python:
        return "script"
    if not os.access(path, os.R_OK):
        return "executable"
    shebang = _shebang(path)
    if "python" in " ".join(shebang) and not no_python:
        return "executable" if executable and not shebang[0].endswith("/env") else "script"
    if shebang or path.lower().endswith(_SHELL_ENDINGS):
        return "shell"
    with open(path, "rb") as file:
        binary = b"\0" in file.read(256)
    if binary and not executable:
        raise UserError(f"{shown(path, 200)} is not executable; chmod +x it", CANNOT_EXECUTE)
    return "executable" if binary else "shell" if no_python else "script"


def command_for(target: Target | None, python: str) -> tuple[str, ...]:
    if target is None:
        return (python,)
    if target.kind == "script" and target.name.endswith(".ipynb"):
        return (python, _RUN_NOTEBOOK, *target.words)
    if target.kind in ("script", "module"):
        return (python, *(["--"] if target.name[:1] == "-" and target.name != "-" else []), *target.words)
    path = os.path.join(".", target.name) if os.path.isfile(target.name) else target.name
    if target.kind == "shell":
        # Through its interpreter, as the kernel would, so that it needs no x bit.
        return (*(_shebang(path) or ["bash"]), path, *target.args)
    return (path, *target.args)


def own_command() -> list[str]:
    """By its full path, for those who start it without our PATH."""
    by_name = os.path.basename(sys.argv[0]) == "cpulaunch"
    return [os.path.abspath(sys.argv[0])] if by_name else [sys.executable, "-m", "cpulaunch"]


def _is_tool_environment() -> bool:
    """Whether pipx or `uv tool` made this Python for cpulaunch alone."""
    return any(os.path.exists(os.path.join(sys.prefix, mark)) for mark in ("pipx_metadata.json", "uv-receipt.toml"))


def _has_torch() -> bool:
    return any(os.path.isdir(os.path.join(folder, "torch")) for folder in sys.path if folder)


def choose_python(wanted: str | None, environ: Mapping[str, str]) -> str:
    """`wanted`; else our own Python where it shares an environment with torch; else the active one."""
    if wanted:
        found = which(os.path.expanduser(wanted), environ)
        if not found:
            raise UserError(f"--python: {shown(wanted, 200)} is not a program; give the path of a Python")
        return found
    active = which("python", environ) or which("python3", environ)
    if not active:
        return sys.executable
    activated = any(
        environ.get(name) and active.startswith(os.path.join(environ[name], ""))
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX")
    )
    if _is_tool_environment():
        return active
    # `env/bin/cpulaunch` means that environment, as `env/bin/torchrun` does. A copy in ~/.local/bin
    # or conda's base must not override the environment that the user activated.
    started_by_path = os.path.dirname(which("cpulaunch", environ) or "") != os.path.dirname(sys.argv[0])
    if _has_torch() and (started_by_path or not activated):
        return sys.executable
    return active
