"""Recognises a checkpoint being written, and makes torch.save replace its file in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys

from ..core.patching import patch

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
    return not (path.endswith(_LOG_ENDINGS) or path.startswith(_NO_CHECKPOINTS_IN) or "tfevents" in path)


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


def guard_torch_save(saving: Callable[[str | None], AbstractContextManager[None]]) -> None:
    def wrap(inner: Any) -> Any:
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            path = os.fspath(f) if isinstance(f, (str, os.PathLike)) else None
            with saving(path):
                if not isinstance(path, str) or not _write_draft_then_rename(
                    path, lambda draft: inner(obj, draft, *args, **kwargs)
                ):
                    inner(obj, f, *args, **kwargs)

        return save

    patch("walltime", "torch.serialization:save", wrap)


def _mode_to_keep(path: str) -> int | None:
    """None for a new file. Raises OSError where a rename would not do what a write does."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_uid == os.geteuid()
    if not plain or not os.access(path, os.W_OK):
        raise OSError(f"{path} cannot be replaced")
    return stat.S_IMODE(found.st_mode)


def _is_out_of_space(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return "inline_container" in str(error)  # all that torch's zip writer says of a failed write


def _write_draft_then_rename(path: str, write: Callable[[str], None]) -> bool:
    """Even SIGKILL then leaves the previous checkpoint whole. False: write it in place instead."""
    final = os.path.realpath(path)
    # A folder, since torch writes the file's own name into it. The next run reuses and removes a stale one.
    name = os.path.basename(path)
    folder = os.path.join(os.path.dirname(final), f".{name}.{os.environ.get('RANK', '0')}{_DRAFT_ENDING}")
    draft = os.path.join(folder, name)
    try:
        mode = _mode_to_keep(final)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
    except OSError:
        return False
    try:
        write(draft)
        if mode is not None:
            os.chmod(draft, mode)
        os.replace(draft, final)
    except (OSError, RuntimeError) as error:
        # No room for two copies; or a bind mount; or another copy of the script took the draft away.
        if _is_out_of_space(error) or getattr(error, "filename", None) == draft or not os.path.isdir(folder):
            return False
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return True
