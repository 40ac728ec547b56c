"""Reads and writes `cpulaunch.toml`. Every error names its line, and a save keeps the rest as its owner wrote it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cpulaunch.errors import UserError, nearest, shown
from cpulaunch.files import read_text, write_atomically
from cpulaunch.settings import OPTIONS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
MAX_BYTES = 1 << 20
ENTRY_KEYS = ("script", "args", "machine", "note")
SETTING_KEYS = tuple(name for name in OPTIONS if name != "profile")
NEW_FILE = f"""\
# Settings for cpulaunch, by script and kind of machine. Any flag can be a key; edit freely.
version = {VERSION}
"""
LOCK_PATIENCE = 10.0
_MAX_KEY_PARTS = 8
# An unclosed quote matches too, to stay linear.
_STRING_OR_COMMENT = "|".join(
    (r'"""(?:\\[\s\S]?|[^\\])*?(?:"{3,5}|\Z)', r"'{3}[\s\S]*?(?:'{3,5}|\Z)", r'"(?:\\.|[^"\\\n])*"?', r"'[^'\n]*'?|#.*")
)
_ENTRY_HEADER = re.compile(r"\s*\[\[\s*[\"']?profile[\"']?\s*\]\]")


class Entry(NamedTuple):
    script: str | None
    args: tuple[str, ...]
    machine: str | None
    settings: dict[str, Any]
    line: int


def field_name(key: str) -> str:
    """Keys may be spelled like the flags."""
    return key.strip().lower().lstrip("-").replace("-", "_")


class _Source:
    """tomllib keeps no positions, so a key's line is looked up in the text."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.lines = text.split("\n")
        self.entry_lines = [number for number, line in enumerate(self.lines, 1) if _ENTRY_HEADER.match(line)]

    def error(self, key: str, message: str, start: int = 1) -> UserError:
        pattern = re.compile(rf"[^#]*?(?<![\w-]){re.escape(key[:1000])}[\"']?\s*[=\].]")
        later = enumerate(self.lines[start - 1 :], start)
        line = next((number for number, text in later if pattern.match(text[:1000])), start)
        return UserError(f"{self.path}:{line}: {message}")

    def unknown(self, key: str, known: tuple[str, ...], start: int = 1) -> UserError:
        close = nearest(field_name(key), known)
        fix = f"did you mean {close!r}?" if close else "use the name of a flag of cpulaunch --help-all"
        return self.error(key, f"unknown key {shown(key)}; {fix}", start)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict):
        raise ValueError("a table is not a value; write key = value")
    return ",".join(map(_text, value)) if isinstance(value, list) else str(value)


def _setting(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    if value is True and option.bare is not None:
        value = option.bare
    if not option.repeats:
        return option.parse(_text(value))
    if isinstance(value, dict):  # A variable's 1 or true is meant as it is written.
        value = [f"{key}={str(item).lower() if isinstance(item, bool) else _text(item)}" for key, item in value.items()]
    return tuple(option.parse(_text(item)) for item in (value if isinstance(value, list) else [value]))


def _entry(table: dict[str, Any], source: _Source, line: int) -> Entry:
    keys: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = field_name(key)
        if name in keys or name in settings:
            raise source.error(key, f"{name} is set twice; keep one", line)
        if name == "args":
            words = value.split() if isinstance(value, str) else value
            if not isinstance(words, list):
                raise source.error(key, 'args is not a list; write it like ["resnet"]', line)
            keys[name] = tuple(map(str, words))
        elif name in ENTRY_KEYS:
            if not isinstance(value, str):
                raise source.error(key, f"{name} is not text; put it in quotes", line)
            keys[name] = value
        elif name in SETTING_KEYS:
            try:
                settings[name] = _setting(name, value)
            except ValueError as error:
                raise source.error(key, f"{name}: {error}", line) from None
        else:
            raise source.unknown(key, (*ENTRY_KEYS, *SETTING_KEYS), line)
    return Entry(keys.get("script"), keys.get("args", ()), keys.get("machine"), settings, line)


def with_plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces, which TOML allows only in strings and comments."""
    if text.isascii():
        return text
    return re.sub(f"({_STRING_OR_COMMENT})|[\u00a0\u202f\u3000]", lambda found: found[1] or " ", text)


def _check_keys(text: str, path: str) -> None:
    """tomllib's time and memory grow with the square of a dotted key's length."""
    bare = re.sub(_STRING_OR_COMMENT, lambda found: "\n" * found[0].count("\n"), text)
    if found := re.search(rf"(?:\.[^.,=\n]*){{{_MAX_KEY_PARTS}}}", bare):
        line = bare.count("\n", 0, found.start()) + 1
        raise UserError(f"{path}:{line}: over {_MAX_KEY_PARTS} dotted parts; write key = value, with text in quotes")


def _parse_toml(text: str, path: str) -> dict[str, Any]:
    _check_keys(text, path)
    try:
        return tomllib.loads(with_plain_spaces(text))
    except (ValueError, RecursionError) as error:
        found = re.search(r" \(at line (\d+)", str(error))
        line = found[1] if found else text.rstrip().count("\n") + 1
        cause = str(error).partition(" (at ")[0][:200]
        raise UserError(f'{path}:{line}: {cause}; write TOML, like threads = 8 or omp = "gnu"') from None


def parse_entries(text: str, path: str) -> list[Entry]:
    document = _parse_toml(text, path)
    source = _Source(path, text)
    version = document.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise source.error(
            "version", f"version {shown(str(version))} is not {VERSION}; upgrade cpulaunch, or tune again"
        )
    tables = document.pop("profile", [])
    for key in document:
        if field_name(key) in (*ENTRY_KEYS, *SETTING_KEYS):
            raise source.error(key, f"{shown(key)} is outside an entry; put a line [[profile]] above it")
        raise source.unknown(key, ("version", "profile", *SETTING_KEYS))
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise source.error("profile", "an entry starts with [[profile]]; double the brackets")
    lines = source.entry_lines if len(source.entry_lines) == len(tables) else [1] * len(tables)
    return [_entry(table, source, line) for table, line in zip(tables, lines)]


def read_entries(path: str) -> list[Entry]:
    """With each script named from the file's folder, however it was written."""
    entries = parse_entries(read_text(path, "profile", MAX_BYTES), path)
    folder = os.path.dirname(path)
    return [entry._replace(script=entry.script and _script_from(folder, entry.script)) for entry in entries]


def _script_from(folder: str, written: str) -> str:
    if re.match(r"\s*-m\s", written):
        return " ".join(written.split())
    if "\0" in written:
        return written
    if not os.path.exists(os.path.join(folder, written)):
        written = os.path.expandvars(os.path.expanduser(written.strip().replace("\\", "/")))
    parent, name = os.path.split(os.path.join(folder, written))
    return os.path.relpath(os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))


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
    import tomlkit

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
    import tomlkit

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
