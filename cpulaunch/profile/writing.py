"""Saves tuned settings, and keeps the rest of the file as its owner wrote it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tomlkit

from cpulaunch.errors import UserError
from cpulaunch.files import read_text, write_atomically
from cpulaunch.profile.reading import MAX_BYTES, SETTING_KEYS, VERSION, field_name, parse_entries, with_plain_spaces
from cpulaunch.settings import OPTIONS

NEW_FILE = f"""\
# Settings for cpulaunch, by script and kind of machine. Any flag can be a key; edit freely.
version = {VERSION}
"""
LOCK_PATIENCE = 10.0


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """Nodes of several kinds may finish tuning together. A folder is a lock that NFS honours too."""
    lock, deadline = path + ".lock", time.monotonic() + LOCK_PATIENCE
    while time.monotonic() < deadline:  # After that, its holder has died.
        try:
            os.mkdir(lock)
            break
        except FileExistsError:
            time.sleep(0.05)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(lock)


def _toml_value(name: str, value: Any) -> Any:
    if name == "env":
        table = tomlkit.inline_table()
        table.update(dict(value))
        return table
    if isinstance(value, (bool, int)):
        return value
    texts = OPTIONS[name].texts(value)
    return texts if OPTIONS[name].repeats else texts[0]


def with_entry(
    text: str,
    path: str,
    script: str,
    args: tuple[str, ...],
    machine: str,
    settings: Mapping[str, Any],
    note: str,
) -> str:
    """The file's text with that entry added, or with its settings replaced."""
    keys = [(entry.script, entry.args, entry.machine) for entry in parse_entries(text, path)]
    values = {"note": note, **{name: _toml_value(name, value) for name, value in settings.items()}}
    if (script, args, machine) not in keys:
        entry = {"script": script, "args": list(args), "machine": machine, **values}
        return f"{text.rstrip()}\n\n[[profile]]\n{tomlkit.dumps(entry)}"
    document: Any = tomlkit.parse(with_plain_spaces(text))
    table = document["profile"][max(i for i, key in enumerate(keys) if key == (script, args, machine))]
    for key in list(table):
        name = field_name(key)
        if name in values:
            table[key] = values.pop(name)
        elif name in SETTING_KEYS:
            del table[key]
    table.update(values)
    return tomlkit.dumps(document)


def save_entry(
    path: str, script: str, args: tuple[str, ...], machine: str, settings: Mapping[str, Any], note: str
) -> None:
    try:
        with _locked(path):
            text = read_text(path, "profile", MAX_BYTES) if os.path.exists(path) else ""
            updated = with_entry(text if text.strip() else NEW_FILE, path, script, args, machine, settings, note)
            parse_entries(updated, path)  # Never leave a file that would stop the next launch.
            write_atomically(path, updated, 0o644)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose another place with --profile") from None
