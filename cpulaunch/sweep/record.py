"""A sweep's folder: the record of its runs, and their logs. All nodes and array tasks share the runs through it.

record.jsonl is only appended to. After a line with the version, each line updates the fields of one run, or lists
the files of one version of the code. A run belongs to whoever holds its claim and the lock on its log. The run's own
processes inherit that lock, so where locks work it lasts as long as anything of the run lives, whatever was killed.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import struct
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from cpulaunch.errors import UserError, shown
from cpulaunch.sweep import claims

VERSION = 1
OK, FAILED, STOPPED, RUNNING, WAITING = "ok", "failed", "stopped", "running", "waiting"
RESULT_FILES = ("results.csv", "results.json")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("key", "status", "launch", "host", "cpus", "pattern", "code", "began_with", "kept_for"), str),
    **{"log_start": int, "place": list, "files": dict},
    **dict.fromkeys(("run", "exit_status", "started", "seconds", "peak_bytes", "metric"), (int, float)),
}

Entry = dict[str, Any]


class Record:
    def __init__(self, folder: str) -> None:
        self.folder, self.path = folder, os.path.join(folder, "record.jsonl")
        self.runs: dict[int, Entry] = {}
        self.versions: dict[str, Entry] = {}  # the files of each version of the code
        self.changed: list[int] = []  # the run of each line that has been read, in order
        self._offset = 0

    def log(self, run: int) -> str:
        return os.path.join(self.folder, "logs", f"{run}.log")

    def status(self, run: int) -> str:
        return str(self.runs.get(run, {}).get("status", WAITING))

    def has_started(self, run: int) -> bool:
        return self.status(run) != WAITING

    def log_start(self, run: int) -> int:
        """The offset from which the log is whole, and of the last attempt."""
        return max(self.runs[run].get("log_start") or 0, 0)

    def place(self) -> list[str]:
        """The working directory, also as seen from the folder: that stays when a whole project moves."""
        return [os.getcwd(), os.path.relpath(os.getcwd(), os.path.realpath(self.folder))]

    def numbers(self, keys: Sequence[tuple[str, Entry]], write: bool, again: Collection[int] = ()) -> list[int]:
        """A run keeps its number, whatever other runs come and go. Those in `again` start afresh under a new one."""
        has_results = any(os.path.exists(os.path.join(self.folder, name)) for name in RESULT_FILES)
        is_new = not os.path.exists(self.path)
        if has_results and is_new:
            raise UserError(f"--dir: {shown(self.folder, 200)} has results that are no sweep's; choose another folder")
        if write:
            os.makedirs(os.path.dirname(self.log(0)), exist_ok=True)
        with self._opened(write) if write or not is_new else contextlib.nullcontext(-1) as descriptor:
            known = {entry.get("key"): run for run, entry in self.runs.items()}
            last, seen, new, numbers = max(self.runs, default=0), Counter[str](), [], []
            for key, parameters in keys:
                seen[key] += 1
                key += f"-{seen[key]}"  # equal rows are repeats
                if key not in known or known[key] in again:
                    known[key] = last = last + 1
                    new.append({"run": last, "key": key, "parameters": parameters})
                numbers.append(known[key])
            if write:
                self._append(descriptor, new)
        return numbers

    def refresh(self) -> None:
        with self._opened(write=False):
            pass

    def update(self, run: int, **fields: object) -> None:
        self.update_all([{"run": run, **fields}])

    def update_all(self, entries: list[Entry]) -> None:
        with self._opened(write=True) as descriptor:
            self._append(descriptor, entries)

    def claim(self, run: int, stack: contextlib.ExitStack) -> tuple[claims.Claim, int] | None:
        """With the descriptor of its lock, until the stack closes. None while the run is alive elsewhere."""
        descriptor = os.open(self.log(run), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        stack.callback(os.close, descriptor)
        try:
            _lock(descriptor, fcntl.F_WRLCK, wait=False)
        except (BlockingIOError, PermissionError):
            return None
        stack.callback(_lock, descriptor, fcntl.F_UNLCK, wait=False)  # also for what has inherited it
        claim = claims.take(self._claim_name(str(run)))
        if claim is None:
            return None
        stack.callback(claim.release)
        claim.keep_alive()
        return claim, descriptor

    def _claim_name(self, name: str) -> str:
        os.makedirs(folder := os.path.join(self.folder, ".claims"), exist_ok=True)
        return os.path.join(folder, name)

    @contextlib.contextmanager
    def _opened(self, write: bool) -> Iterator[int]:
        """Reads what is new. Opening and locking each time makes a network file system drop its cache."""
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND if write else os.O_RDONLY
        # Two nodes that append at once can write over each other.
        with claims.held(self._claim_name("record")) if write else contextlib.nullcontext():
            descriptor = os.open(self.path, flags, 0o666)
            try:
                _lock(descriptor, fcntl.F_WRLCK if write else fcntl.F_RDLCK, wait=True)
                self._read(descriptor)
                yield descriptor
            finally:
                os.close(descriptor)

    def _append(self, descriptor: int, entries: list[Entry]) -> None:
        size = os.fstat(descriptor).st_size
        lines = map(json.dumps, entries if self._offset else [{"version": VERSION}, *entries])
        with open(descriptor, "ab", closefd=False) as file:
            # A crash or a full disk may have left half a line.
            file.write(b"\n" * (size > self._offset) + "".join(line + "\n" for line in lines).encode())
        self._read(descriptor)

    def _read(self, descriptor: int) -> None:
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(self._offset)
            for line in file:
                entry = _entry(line)
                if not self._offset and (entry.get("version") != VERSION or not line.endswith(b"\n")):
                    cause = "is from a newer cpulaunch; upgrade" if "version" in entry else "is no sweep's; move it"
                    raise UserError(f"{shown(self.path, 200)} {cause}, or choose another --dir")
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                if isinstance(run := entry.get("run"), int):
                    self.runs.setdefault(run, {}).update(entry)
                    self.changed.append(run)
                elif entry.get("code") and entry.get("files") is not None:
                    self.versions[entry["code"]] = entry["files"]


def _entry(line: bytes) -> Entry:
    """A damaged line or field counts as unwritten, which at worst repeats its run."""
    try:
        fields = json.loads(line).items()
    except (ValueError, AttributeError, RecursionError):
        return {}
    return {name: value for name, value in fields if value is None or isinstance(value, _FIELDS.get(name, object))}


def _lock(descriptor: int, kind: int, wait: bool) -> None:
    """A lock of the open file, which children inherit. Not flock on Linux: GPFS keeps that to one node."""
    try:
        if sys.platform.startswith("linux"):
            whole_file = struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, whole_file)
        else:
            mode = {fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_UNLCK: fcntl.LOCK_UN}[kind]
            fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
