"""Recognises a checkpoint being written, and makes the usual save functions replace its file in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from functools import partial

from ..core.patching import patch
from ..core.safety import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from typing import Any

_SAVING_PACKAGES = {"torch", "safetensors", "numpy", "joblib", "transformers", "accelerate"}
_SAVING_PACKAGES |= {"lightning", "pytorch_lightning"}
_LOG_ENDINGS = (".log", ".out", ".err", ".txt", ".csv", ".tsv", ".jsonl", ".wandb", ".lock", ".pyc", " (deleted)")
_NO_CHECKPOINTS_IN = ("/dev/", "/proc/", "/sys/")
_DRAFT_ENDING = ".partial"
# Each takes what it saves, and then the path under this name.
_SAVE_FUNCTIONS = {
    "torch.serialization:save": "f",
    "torch.jit._serialization:save": "f",
    "safetensors.torch:save_file": "filename",
    "lightning.fabric.utilities.cloud_io:_atomic_save": "filepath",  # by way of /tmp, and so with a copy in place
    "lightning_fabric.utilities.cloud_io:_atomic_save": "filepath",
}


def in_save_function(except_thread: int | None = None) -> bool:
    for thread, innermost in sys._current_frames().items():
        frame = None if thread == except_thread else innermost
        while frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            name = frame.f_code.co_name
            saves = name.lstrip("_").partition("_")[0] in ("save", "savez", "dump")
            if name == "_write_draft_then_rename" or (saves and package in _SAVING_PACKAGES):
                return True
            frame = frame.f_back
    return False


def may_be_checkpoint(path: str, open_flags: int) -> bool:
    if not open_flags & (os.O_WRONLY | os.O_RDWR) or open_flags & os.O_APPEND:
        return False
    return not (is_log(path) or path.startswith(_NO_CHECKPOINTS_IN))


def is_log(path: str) -> bool:
    return path.endswith(_LOG_ENDINGS) or "tfevents" in path


def is_draft(path: str) -> bool:
    return os.path.dirname(path).endswith(_DRAFT_ENDING)


def has_unfinished_file() -> bool:
    import fcntl

    try:
        descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return False
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                if may_be_checkpoint(path, fcntl.fcntl(descriptor, fcntl.F_GETFL)):
                    return True
    return False


def guard_saves(saving: Callable[[str | None], AbstractContextManager[None]]) -> None:
    def wrap(keyword: str, inner: Any) -> Any:
        def save(*args: Any, **kwargs: Any) -> None:
            def write(target: Any) -> None:
                if keyword in kwargs:
                    inner(*args, **{**kwargs, keyword: target})
                else:
                    inner(args[0], target, *args[2:], **kwargs)

            target = args[1] if len(args) > 1 else kwargs.get(keyword)
            path = os.fspath(target) if isinstance(target, (str, os.PathLike)) else None
            # torch pickles each tensor through a buffer in the old format. Any other buffer is on its way somewhere.
            elsewhere = "" if kwargs.get("_use_new_zipfile_serialization", True) else None
            with saving(elsewhere if path is None else path):
                if not isinstance(path, str) or not _write_draft_then_rename(path, write):
                    inner(*args, **kwargs)

        return save

    def opening(inner: Any) -> Any:
        def __init__(file: Any, /, *args: Any, **kwargs: Any) -> None:
            with saving("" if (args[1:] or [kwargs.get("mode", "r")])[0] != "r" else None):
                inner(file, *args, **kwargs)

        return __init__

    for target, keyword in _SAVE_FUNCTIONS.items():
        patch("walltime", target, partial(wrap, keyword), optional=True)
    patch("walltime", "h5py:File.__init__", opening)  # it opens its files in C


def _write_draft_then_rename(path: str, write: Callable[[str], None]) -> bool:
    """Neither SIGKILL nor a full disk then costs the previous checkpoint. False: write it in place instead."""
    final = os.path.realpath(path)
    # A folder, since torch writes the file's own name into it. The next run reuses and removes a stale one.
    name = os.path.basename(path)
    folder = os.path.join(os.path.dirname(final), f".{name}.{os.environ.get('RANK', '0')}{_DRAFT_ENDING}")
    draft, previous = os.path.join(folder, name), os.path.exists(final)
    if previous and not (os.path.isfile(final) and os.access(final, os.W_OK)):
        return False
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
    except OSError as error:
        if previous and error.errno in (errno.ENOSPC, errno.EDQUOT):
            say(f"no room to save {path}; the previous file is kept")
            raise
        return False
    try:
        write(draft)
        _replace(draft, final) if previous else os.replace(draft, final)
    except Exception:
        if not os.path.isdir(folder):  # another copy of the script has taken the draft away
            return False
        if previous:
            say(f"saving {path} has failed; the previous file is kept")
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return True


def _replace(draft: str, final: str) -> None:
    import shutil

    with open(draft, "rb") as new:
        os.fsync(new.fileno())  # NFS tells of a full disk only now
        found, size = os.stat(final), os.fstat(new.fileno()).st_size
        if found.st_nlink == 1 and found.st_uid == os.geteuid():
            os.chmod(draft, stat.S_IMODE(found.st_mode))
            with contextlib.suppress(OSError):  # a bind mount
                return os.replace(draft, final)
        # A rename would not do what a write does. The room is reserved before the first old byte goes.
        with open(final, "r+b") as old:
            try:
                if size > found.st_size and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(old.fileno(), found.st_size, size - found.st_size)
            except OSError:
                old.truncate(found.st_size)
                raise
            shutil.copyfileobj(new, old)
            old.truncate()
