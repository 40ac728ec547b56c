"""What one run of a job leaves for the next, in a folder that all its nodes see."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text, write_atomically
from cpulaunch.schedulers.base import RESTART_COUNT, Scheduler

VERSION = 1
RESUME_JOB = "CPULAUNCH_RESUME_JOB"  # names an earlier chain of jobs, whose checkpoints this one takes over
_KEEP_SECONDS = 90 * 86400
_OWN_FILE = re.compile(r"job-.*\.(json|new|done|world|(un)?saved\.txt|checkpoints|rank\d+)")


class Record(NamedTuple):
    restarts: int = 0
    script: str = ""
    ranks: int = 0  # DDP ranks on all nodes; 0 when unknown
    # The first records lack these two.
    chain: str = ""  # the id of the job that began the training
    fruitless: int = 0  # runs in a row that have saved nothing


def _folder(environ: Mapping[str, str]) -> Path:
    state = environ.get("XDG_STATE_HOME") or os.path.join(environ.get("HOME") or Path.home(), ".local", "state")
    # Some sites mount homes read-only on compute nodes.
    choices = (Path(state, "cpulaunch", "jobs"), Path(".cpulaunch-jobs"))
    for folder in choices:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder.absolute()
    raise UserError(f"--requeue cannot write to {choices[0]}; set XDG_STATE_HOME to a shared folder of yours")


def _passed_count(environ: Mapping[str, str]) -> int:
    text = environ.get(RESTART_COUNT, "").strip() or "0"
    if text.isdecimal() and len(text) < 10:
        return int(text)
    say(f"{RESTART_COUNT} is {shown(text)}, which is no count, so it is ignored; unset it")
    return 0


class RecordFolder:
    def __init__(self, scheduler: Scheduler, environ: Mapping[str, str], resumed: str = "") -> None:
        self._scheduler = scheduler
        self._folder = _folder(environ)
        known = scheduler.restarts()
        # In a job's first run, a file with its id is that of an older job.
        self.previous = Record() if known == 0 else self._read()
        self.restarts = max(self.previous.restarts, known or 0, _passed_count(environ))
        self.done_file = self._path(scheduler.id, f"{self.restarts}.done")
        # The first rank writes WORLD_SIZE here: only the nodes together know it.
        self.world_file = self._path(scheduler.id, f"{self.restarts}.world")
        # The hook's walltime/work.py writes these two, and takes them for logs. Its training.py fills `checkpoints`.
        self.saved_file = self._path(scheduler.id, f"{self.restarts}.saved.txt")
        self.unsaved_file = self._path(scheduler.id, f"{self.restarts}.unsaved.txt")
        self.chain = self.previous.chain or resumed or scheduler.id
        self.checkpoints = self._path(self.chain, "checkpoints")
        self.run_name = f"{zlib.crc32(os.fsencode(scheduler.id)):08x}-{self.restarts}"

    def _path(self, job_id: str, ending: str) -> Path:
        cluster = zlib.crc32(os.fsencode(self._scheduler.title + self._scheduler.cluster))
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", job_id)[:100]
        return self._folder / f"job-{name}-{cluster:08x}.{ending}"

    def _read(self) -> Record:
        path = self._path(self._scheduler.id, "json")
        if not path.exists():
            return Record()
        try:
            saved = json.loads(read_text(path, "record of restarts"))
            if saved["version"] == VERSION:
                later = str(saved.get("chain", "")), int(saved.get("fruitless", 0))
                return Record(int(saved["restarts"]), str(saved["script"]), int(saved["ranks"]), *later)
        except (ValueError, LookupError, TypeError):
            pass
        raise UserError(f"{path} is damaged or from another version; delete it to count restarts anew")

    def write(self, job_id: str, record: Record) -> None:
        """Raises OSError."""
        write_atomically(self._path(job_id, "json"), json.dumps({"version": VERSION, **record._asdict()}))

    def world_size(self) -> int:
        try:
            return self.previous.ranks or int(self.world_file.read_text())
        except (OSError, ValueError):
            return 0

    def is_done(self) -> bool:
        # A listing, since NFS caches that a name is missing.
        return self.done_file.name in self._names()

    def has_saved(self) -> bool | None:
        """Whether this run has written more than logs. None if no Python of it could tell."""
        names = self._names()
        return True if self.saved_file.name in names else False if self.unsaved_file.name in names else None

    def unsaved(self) -> tuple[int, int]:
        """The steps and seconds since the last save."""
        try:
            steps, seconds = map(int, self.unsaved_file.read_text().split())
        except (OSError, ValueError):
            return 0, 0
        return steps, seconds

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("*.json"))

    def disown_checkpoints(self) -> None:
        """Those of an older job with the same id stay on the disk, and are never resumed."""
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def delete_checkpoints(self, launch: str) -> None:
        """Of one command: a job script may hold several."""
        for file in self.checkpoints.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, LookupError):
                entry = json.loads(file.read_text())
                if entry["launch"] == launch:
                    file.unlink()
                    shutil.rmtree(entry["path"])
                    os.rmdir(os.path.dirname(entry["path"]))
        with contextlib.suppress(OSError):
            self.checkpoints.rmdir()

    def presence(self, rank: int) -> Path:
        """Exists while that rank runs, where each has a cpulaunch of its own."""
        return self._path(self._scheduler.id, f"{self.restarts}.rank{rank}")

    def others_present(self) -> bool:
        prefix = self.presence(0).name[:-1]
        return any(name.startswith(prefix) for name in self._names())

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []

    def tidy(self) -> None:
        own = (self.done_file, self.world_file, self.saved_file, self.unsaved_file)
        for name in filter(_OWN_FILE.fullmatch, self._names()):
            path = self._folder / name
            with contextlib.suppress(OSError):
                if path in own or path.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
