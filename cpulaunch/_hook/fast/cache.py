"""Where --fast keeps what it has found out about this processor, this torch and this code of ours."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import torch

from . import native

_MODEL = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


def folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cpulaunch", name)


def path(kind: str) -> Path:
    """A name in the user's cache. Neither it nor its folder need exist."""
    return folder("fast") / f"{kind}-{_setting()}"


def read(file: Path) -> dict[str, object]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write(file: Path, values: dict[str, str]) -> bool:
    draft = file.with_name(f"{file.name}.{os.urandom(4).hex()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(values))
        draft.replace(file)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return False
    return True


@cache
def _setting() -> str:
    facts = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__, torch.__config__.show()]
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        facts += [line for line in takewhile(str.strip, lines) if line.startswith(_MODEL)]
    digest = hashlib.sha256(repr(facts).encode())
    here = Path(__file__).parent
    for source in sorted([*here.rglob("*.py"), *here.parent.glob("core/*.py"), *map(Path, native.paths[:1])]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
