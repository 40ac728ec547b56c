"""Carries one call of a framework's training loop from one job to the next.

Config `chain`: `folder`, which lists the checkpoints of this chain of jobs and no others; `run`, a name for this job;
and `launch`, a name for the launcher's command. The folder holds a JSON entry for each training, NAME.RUN.json, where
RUN is the job that has last taken it up. The checkpoints lie with the script's own, in a folder that nothing rotates.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..core.notices import first_line
from ..core.safety import say
from ..core.snapshot import Generators
from .handlers import Handlers
from .position import Position, restore_generators
from .traits import digest

VERSION = 1
FOLDER = "_cpulaunch"
EXTRAS = "ranks.pt"
_SMALL_ELEMENTS = 1 << 16
_MUST_MATCH = ("command", "model", "settings")
# Saves between warnings bound the loss to a node's failure, or to an evaluation that is longer than the margin.
_PERIOD_SECONDS, _PERIOD_IN_SAVES = 1800, 100


class Training:
    """All ranks make the same calls, and the first decides."""

    def __init__(self, handlers: Handlers, chain: dict[str, str], ranks: int) -> None:
        self.handlers, self._chain = handlers, chain
        self._together = ranks > 1 and torch.distributed.is_initialized()
        self.rank = torch.distributed.get_rank() if self._together else 0
        self.position = Position()
        self.resumed: Path | None = None  # the checkpoint
        self.extras: dict[str, Any] = {}  # what this rank had saved beside it
        self._entry: dict[str, Any] = {}  # empty if we leave this training alone
        self._saved_step: int | None = None
        self._due = time.monotonic() + _PERIOD_SECONDS

    def model(self) -> Any:
        raise NotImplementedError

    def describe(self) -> tuple[str, dict[str, str]]:
        """The folder for checkpoints, and the traits of this training. Raises if it cannot be carried."""
        raise NotImplementedError

    def latest_saves(self) -> list[str]:
        """What the script would take for its own latest checkpoint."""
        raise NotImplementedError

    def write(self, folder: Path) -> dict[str, Any]:
        """Saves the framework's checkpoint, with no collective, and returns what that leaves out."""
        raise NotImplementedError

    def close_logs(self) -> None:
        """Before the process ends with no exit handlers."""

    @property
    def is_carried(self) -> bool:
        return bool(self._entry)

    @property
    def was_finished(self) -> bool:
        return bool(self.resumed and self._entry["finished"])

    def begin(self, choice: object) -> None:
        """`choice` is the checkpoint that the script asks to resume from."""
        entry: dict[str, Any] = {}
        self._choice = [os.fspath(choice)] if isinstance(choice, (str, os.PathLike)) else []
        if self.rank == 0:
            try:
                with self.handlers.work.paused():
                    entry = self._take_entry()
            except Exception as error:
                say(f"this training will not be saved at the walltime warning ({first_line(error)})")
        self._entry = self._gather(entry)[0]
        if self._entry.get("path"):
            self.resumed = Path(self._entry["path"])
            ranks = torch.load(self.resumed / EXTRAS, weights_only=False)
            self.extras = ranks[self.rank % len(ranks)]
            if not self.was_finished:
                vars(self.position).update(self.extras["position"])

    def _take_entry(self) -> dict[str, Any]:
        if not self.handlers.intercepting:
            raise RuntimeError("it runs in a helper process of the script")
        folder, traits = self.describe()
        if "://" in folder:
            folder = "."
        traits["command"] = digest(" ".join(sys.argv))
        slot = [os.environ.get(name) for name in ("CPULAUNCH_RUN", "CPULAUNCH_INSTANCE", "RANK")]
        entry = {"version": VERSION, "slot": slot, "traits": traits, "launch": self._chain["launch"], "saves": 0}
        entry.update(name=f"{time.time_ns()}-{os.getpid()}", folder=os.path.abspath(folder), advances=True)
        files = sorted(Path(self._chain["folder"]).glob("*.json"))
        earlier = {file: json.loads(file.read_text()) for file in files if file != self._file(file.name.split(".")[0])}
        waiting = {file: old for file, old in earlier.items() if old["slot"] == slot and old["version"] == VERSION}
        if not waiting:
            return entry
        differences = {file: [n for n in traits if old["traits"].get(n) != traits[n]] for file, old in waiting.items()}
        file = next((file for file in waiting if not differences[file]), next(iter(waiting)))
        old = waiting[file]
        # The one that was interrupted is also known by its turn, in a script without a seed for instance.
        if differences[file] and (old["finished"] or {*differences[file]} & {*_MUST_MATCH}):
            say(f"this training starts anew: the one in {old['path']} has another {' and '.join(differences[file])}")
            return {**entry, "advances": False}
        entry.update(name=old["name"], saves=old["saves"], replaces=old["path"])
        file.rename(self._file(old["name"]))
        if self._choice and not _stamps(self._choice).items() <= old["covers"].items():
            say(f"the script resumes from {self._choice[0]}, so step {old['step']} in {old['path']} is not used")
        elif not os.path.isdir(old["path"]):
            say(f"this training starts anew: {old['path']} is gone")
            entry["advances"] = False
        else:
            say(f"{'restoring the finished training' if old['finished'] else 'resuming'} at step {old['step']}")
            entry.update(path=old["path"], finished=old["finished"])
        return entry

    def _file(self, name: str) -> Path:
        return Path(self._chain["folder"], f"{name}.{self._chain['run']}.json")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.handlers.trainings += 1
        if self.handlers.stop_requested:
            self.handlers.ending.wait(self.handlers.time_to_save)
        try:
            yield
        finally:
            self.handlers.trainings -= 1

    def go_on(self) -> None:
        """The last thing in a resumption."""
        own = self.extras["buffers"]
        for name, buffer in self.model().named_buffers():
            if name in own and own[name].shape == buffer.shape:
                buffer.data = own[name]
        restore_generators(self.extras["generators"])
        self.resumed = None

    def between_steps(self, step: int) -> None:
        if not self.is_carried:
            return
        if self._saved_step is None:
            self._saved_step = step
        stop, due = self._any(self.handlers.stop_requested, time.monotonic() > self._due)
        if (stop or due) and step != self._saved_step and not self._save(step, finished=False):
            if stop:  # the script may have a way of its own
                self._entry = {}
        elif stop:
            with contextlib.suppress(Exception):
                self.close_logs()
            self.handlers.ending.end(self.handlers.stop_signal or self.handlers.warning)

    def finish(self, step: int, at_its_limit: bool) -> None:
        """Keeps the result, since the script may go on to other work, and must then not train this again."""
        if not self.is_carried:
            return
        size = 3 * sum(weight.nbytes for weight in self.model().parameters())  # with the optimizer's state
        folder = self._entry["folder"]
        cramped = os.path.isdir(folder) and 10 * size > shutil.disk_usage(folder).free
        stopped_by_script, cramped = self._any(self.handlers.script_may_stop and not at_its_limit, cramped)
        if cramped and self.rank == 0:
            say(f"{folder} has little room, so this finished training is not kept for a requeued job")
        if not (stopped_by_script or cramped) and self._save(step, finished=True) and "CPULAUNCH_RUN" in os.environ:
            atexit.register(self._forget)

    def _forget(self) -> None:
        """A sweep does not repeat a run that has ended, and may have thousands."""
        if self.rank == 0 and not self.handlers.stop_requested:
            self._file(self._entry["name"]).unlink(missing_ok=True)
            _remove(self._entry["replaces"])

    def _save(self, step: int, finished: bool) -> bool:
        entry, start = self._entry, time.monotonic()
        entry["saves"] += 1
        path = Path(entry["folder"], FOLDER, f"{entry['name']}-{entry['saves']}")
        generators = Generators()
        extras: Any = {"generators": vars(generators), "position": vars(self.position)}
        with self.handlers.ending.postponed(), self.handlers.work.paused(), self.handlers.saving(None):
            try:
                path.mkdir(parents=True, exist_ok=True)
                # The checkpoint has the first rank's buffers, and batch norm's statistics differ between ranks.
                buffers = self.model().named_buffers() if self.rank else ()
                extras["buffers"] = {name: each for name, each in buffers if each.numel() <= _SMALL_ELEMENTS}
                extras.update(self.write(path))
            except Exception as error:
                extras = first_line(error)
            ranks = self._gather(extras)
            failure = next((each for each in ranks if isinstance(each, str)), "")
            if self.rank == 0:
                failure = failure or self._commit(path, ranks, step, finished)
                _remove(path if failure else entry.get("replaces"))
                if failure:
                    say(f"cannot save step {step} in {path.parent}; earlier checkpoints are kept ({failure})")
                elif self.handlers.stop_requested:
                    say(f"saved step {step} in {path}")
            failure = self._gather(failure)[0]
            if not failure:
                entry["replaces"], self._saved_step = str(path), step
        generators.restore()  # a save must not change the training
        if not failure:
            self.handlers.work.note_save(counts=entry["advances"])
        self._due = time.monotonic() + max(_PERIOD_SECONDS, _PERIOD_IN_SAVES * (time.monotonic() - start))
        return not failure

    def _commit(self, path: Path, ranks: list[Any], step: int, finished: bool) -> str:
        """A checkpoint counts only once its entry names it. Returns what went wrong."""
        file = self._file(self._entry["name"])
        try:
            torch.save(ranks, path / EXTRAS)
            for part in filter(Path.is_file, path.rglob("*")):
                with part.open("rb") as opened:  # NFS tells of a full disk only now
                    os.fsync(opened.fileno())
            covers = _stamps([*self._choice, *self.latest_saves()])  # ours is a later state of these
            saved = {**self._entry, "path": str(path), "step": step, "finished": finished, "covers": covers}
            file.parent.mkdir(exist_ok=True)
            file.with_suffix(".new").write_text(json.dumps(saved))
            file.with_suffix(".new").replace(file)
        except Exception as error:
            return first_line(error)
        return ""

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * (torch.distributed.get_world_size() if self._together else 1)
        if self._together:
            torch.distributed.all_gather_object(values, value)
        return values

    def _any(self, *votes: bool) -> list[bool]:
        if not self._together:
            return list(votes)
        counts = torch.tensor(votes, dtype=torch.int32)
        torch.distributed.all_reduce(counts)
        return [count > 0 for count in counts.tolist()]


def _stamps(paths: list[str]) -> dict[str, int | None]:
    return {os.path.realpath(path): os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in paths}


def _remove(path: str | Path | None) -> None:
    if path:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            Path(path).parent.rmdir()
