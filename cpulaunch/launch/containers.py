"""Carries the hook and the plan into an Apptainer or Singularity container, and keeps the host's libraries out.

Only variables are set, so it works alike for a command and for a job script that holds one.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cpulaunch._hook import CARRIED
from cpulaunch.launch.hooks import BOOT_DIR, HOOK_DIR, SHIM_DIR, wrapper_text
from cpulaunch.libraries import LIBRARIES
from cpulaunch.model import Note, Runtime
from cpulaunch.process.commands import which
from cpulaunch.settings import Settings

_PROGRAMS = ("apptainer", "singularity")
_STARTS = r"\b(?:(?:apptainer|singularity)(?: +-\S+)* +(?:exec|run|shell)|run-singularity)\b"
_NOT_CARRIED = ("PATH", "PYTHONPATH", "LD_PRELOAD", "TMPDIR")  # these name the host's files


def starts_container(command: Sequence[str]) -> bool:
    text = wrapper_text(command)
    return any(program in text for program in _PROGRAMS) and bool(re.search(_STARTS, text))


def for_image(settings: Settings, host: Runtime, notes: list[Note]) -> tuple[Settings, Runtime]:
    """What the host has installed says nothing of the image. Every OpenMP runtime obeys GNU's variables."""
    for name in ("allocator", "omp"):
        if (wanted := getattr(settings, name)) in LIBRARIES:
            text = f"--{name} {wanted} is off: the image may not load the host's library; start cpulaunch in the image"
            notes.append(Note("container", text, True))
            settings = replace(settings, **{name: "auto"})  # type: ignore[arg-type]
    return settings, host._replace(openmp="gnu", libraries={}, broken={}, torch_version=None)


def container_variables(
    command: Sequence[str], environ: Mapping[str, str], changes: Mapping[str, str | None]
) -> dict[str, str]:
    """What to add to `changes`, for the containers that the job may start."""
    if starts_container(command):
        wanted = _hook_variables(command, environ, changes)
    elif "LD_PRELOAD" in changes and any(which(program, environ) for program in _PROGRAMS):
        wanted = {"ENV_LD_PRELOAD": _users("ENV_LD_PRELOAD", environ) or environ.get("LD_PRELOAD", "")}
    else:
        return {}
    # Apptainer reads both spellings, and warns unless they agree. So one that the job script sets is left to it.
    text = wrapper_text(command)
    free = {ending: value for ending, value in wanted.items() if f"{ending}=" not in text}
    return {program.upper() + ending: value for program in _PROGRAMS for ending, value in free.items()}


def _users(ending: str, environ: Mapping[str, str]) -> str:
    return next(filter(None, (environ.get(program.upper() + ending) for program in _PROGRAMS)), "")


def _hook_variables(
    command: Sequence[str], environ: Mapping[str, str], changes: Mapping[str, str | None]
) -> dict[str, str]:
    """By what follows APPTAINER in their names. Those with ENV_ are set in the container, even under --cleanenv."""
    text = wrapper_text(command)

    def is_on(flags: str, *endings: str) -> bool:
        return bool(re.search(rf"\s({flags})(?![\w-])", text)) or any(_users(name, environ) for name in endings)

    carried = {name: value for name, value in changes.items() if value is not None and name not in _NOT_CARRIED}
    wanted = {"ENV_" + CARRIED: json.dumps(carried).encode().hex()}  # a shell evaluates these values
    if tunables := changes.get("GLIBC_TUNABLES"):  # read before the hook starts
        wanted["ENV_GLIBC_TUNABLES"] = _users("ENV_GLIBC_TUNABLES", environ) or tunables
    if not is_on("--writable|-[ceCip]*w[ceCip]*", "_WRITABLE"):  # there a missing mount point is fatal
        package = os.path.dirname(HOOK_DIR).replace('"', '""')
        ours = f'type=bind,"src={package}","dst={package}",ro'
        wanted["_MOUNT"] = "\n".join(filter(None, [_users("_MOUNT", environ), ours]))
    # Our PYTHONPATH can take in the image's, but would replace one from the host. The shim keeps either.
    from_host = environ.get("PYTHONPATH") or _users("ENV_PYTHONPATH", environ) or "PYTHONPATH" in text
    direct = os.path.basename(command[0]) in _PROGRAMS
    if direct and not from_host and not is_on("--no-eval|--compat", "_NO_EVAL", "_COMPAT"):
        wanted["ENV_PYTHONPATH"] = BOOT_DIR + "${PYTHONPATH:+:$PYTHONPATH}"
    else:
        wanted["ENV_PREPEND_PATH"] = ":".join(filter(None, [SHIM_DIR, _users("ENV_PREPEND_PATH", environ)]))
    return wanted
