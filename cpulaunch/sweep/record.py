"""A sweep's folder: the record of its runs, and their logs. All nodes and array tasks share the runs through it.

record.jsonl is only appended to. After a line with the version, each line updates the fields of one run.
A run belongs to whoever holds the lock on its log. The run's own processes inherit that lock, so it lasts
exactly as long as anything of the run lives, whatever was killed.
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
from collections.abc import Iterator, Sequence
from typing import Any

from cpulaunch.errors import UserError, shown
from cpulaunch.probe.root import Root, mount_of, read_mounts

VERSION = 1
OK, FAILED, STOPPED, RUNNING, WAITING = "ok", "failed", "stopped", "running", "waiting"
RESULT_FILES = ("results.csv", "results.json")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LOCAL_LOCKS = {"localflock", "noflock", "nolock", "local_lock=all", "local_lock=posix"}  # Lustre's and NFS's
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("key", "status", "launch", "host", "cpus", "pattern"), str),
    **dict.fromkeys(("run", "exit_status", "started", "seconds", "peak_bytes", "metric"), (int, float)),
}

Entry = dict[str, Any]


class Record:
    def __init__(self, folder: str) -> None:
        self.folder, self.path = folder, os.path.join(folder, "record.jsonl")
        self.runs: dict[int, Entry] = {}
        self.changed: list[int] = []  # the run of each line that has been read, in order
        self._offset = 0

    def log(self, run: int) -> str:
        return os.path.join(self.folder, "logs", f"{run}.log")

    def status(self, run: int) -> str:
        return str(self.runs.get(run, {}).get("status", WAITING))

    def locks_are_shared(self) -> bool:
        """Whether other nodes see our locks."""
        mount = mount_of(os.path.realpath(self.folder), read_mounts(Root()))
        return not (mount and mount.options & _LOCAL_LOCKS)

    def numbers(self, keys: Sequence[tuple[str, Entry]], write: bool) -> list[int]:
        """A run keeps its number for as long as the folder exists, whatever other runs come and go."""
        is_new = not os.path.exists(self.path)
        if any(os.path.exists(os.path.join(self.folder, name)) for name in RESULT_FILES) and is_new:
            raise UserError(f"--dir: {shown(self.folder, 200)} has results that are no sweep's; choose another folder")
        if write:
            os.makedirs(os.path.dirname(self.log(0)), exist_ok=True)
        with self._opened(write) if write or not is_new else contextlib.nullcontext(-1) as descriptor:
            known = {entry.get("key"): run for run, entry in self.runs.items()}
            last, seen, new, numbers = max(self.runs, default=0), Counter[str](), [], []
            for key, parameters in keys:
                seen[key] += 1
                key += f"-{seen[key]}"  # equal rows are repeats
                if key not in known:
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
        with self._opened(write=True) as descriptor:
            self._append(descriptor, [{"run": run, **fields}])

    def claim(self, run: int) -> int | None:
        """The run's log, locked and open for appending. None while the run is alive elsewhere."""
        descriptor = os.open(self.log(run), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            _lock(descriptor, fcntl.F_WRLCK, wait=False)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return None
        return descriptor

    @contextlib.contextmanager
    def _opened(self, write: bool) -> Iterator[int]:
        """Reads what is new. Opening and locking each time makes a network file system drop its cache."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND if write else os.O_RDONLY, 0o666)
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


def release(log: int) -> None:
    """Also for what the run has left in the background."""
    _lock(log, fcntl.F_UNLCK, wait=False)
    os.close(log)
