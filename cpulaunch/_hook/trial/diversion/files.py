"""Sends Python's own file operations through the copy-on-write view."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...core.patching import patch
from . import mirror
from .mirror import View, fail, present

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_SPARED = ("posix", "_io", mirror.__name__)

if TYPE_CHECKING:
    Function = Callable[..., Any]


class ViewEntry:
    """An `os.DirEntry` of a folder that has diverted files in it."""

    def __init__(self, folder: Any, name: Any, located: Any) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)
        self._located = located

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._located, follow_symlinks=follow_symlinks)

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
        except OSError:
            return 0

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class Listing:
    def __init__(self, entries: list[ViewEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[ViewEntry]:
        return self

    def __next__(self) -> ViewEntry:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return mirror.link_target(f"/proc/self/fd/{descriptor}") or ""


def spell(path: Any, dir_fd: int | None = None) -> str:
    if isinstance(path, int):
        return path_of_descriptor(path)
    text = os.fsdecode(path)
    return text if dir_fd is None else os.path.join(path_of_descriptor(dir_fd), text)


class Operations:
    """One method for each kind of `os` function. Each gets the real function first."""

    def __init__(self, view: View, mounted: bool) -> None:
        self.view, self._mounted = view, mounted

    def read(self, real: Function, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
        if isinstance(path, int) or self.view.untouched():
            return real(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", follow)
        place = self.view.for_reading(spell(path, kwargs.pop("dir_fd", None)), follow)
        try:
            return real(os.fsencode(place) if isinstance(path, bytes) else place, *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def access(self, real: Function, path: Any, mode: int, **kwargs: Any) -> bool:
        try:
            if mode & os.W_OK and self.read(posix.statvfs, spell(path, kwargs.get("dir_fd"))).f_flag & os.ST_RDONLY:
                mode &= ~os.W_OK  # The mount is ours, and the write would be diverted.
            return bool(self.read(real, path, mode, **kwargs))
        except OSError:
            return False

    def open(self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> Any:
        if not flags & WRITES:
            return self.read(real, path, flags, mode, dir_fd=dir_fd)
        return real(self.view.for_writing(spell(path, dir_fd), flags), flags, mode)

    def truncate(self, real: Function, path: Any, length: int) -> Any:
        if isinstance(path, int):
            return real(path, length)
        return real(self.view.for_writing(spell(path), os.O_RDWR | (0 if length else os.O_TRUNC)), length)

    def mkdir(self, real: Function, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
        name = spell(path, dir_fd)
        place = self.view.for_creating(name)
        if self._mounted and not self.view.find(name).hidden:
            with contextlib.suppress(OSError):  # In the working directory's copy, other programs can use it too.
                return real(self.view.visible_name(place), *args, **kwargs)
        return real(place, *args, **kwargs)

    def symlink(self, real: Function, src: Any, dst: Any, *_: Any, dir_fd: Any = None, **__: Any) -> Any:
        return real(src, self.view.for_creating(spell(dst, dir_fd)))

    def link(self, real: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
        source = self.view.find(spell(src, kwargs.get("src_dir_fd")))
        place = self.view.for_creating(spell(dst, kwargs.get("dst_dir_fd")))
        if not self.view.is_real(source):
            return real(source.place, place)
        # A write through a hard link would reach the real file.
        if not present(source.place):
            raise fail(errno.ENOENT, spell(src))
        return self.view.lend(source.place, place)

    def unlink(self, _: Function, path: Any, *, dir_fd: Any = None) -> None:
        self.view.remove(spell(path, dir_fd), folder=False)

    def rmdir(self, _: Function, path: Any, *, dir_fd: Any = None) -> None:
        self.view.remove(spell(path, dir_fd), folder=True)

    def rename(self, _: Function, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        self.view.move(spell(src, src_dir_fd), spell(dst, dst_dir_fd))

    def set_attribute(self, real: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Times and modes of real files stay too: scripts pick the newest checkpoint by its time."""
        if isinstance(path, int):
            return real(path, *args, **kwargs)
        entry = self.view.find(spell(path, kwargs.pop("dir_fd", None)), kwargs.get("follow_symlinks", True))
        if self.view.is_real(entry) and present(entry.place):
            return None
        return real(entry.place, *args, **kwargs)

    def getcwd(self, real: Function) -> Any:
        folder = real()
        name = self.view.visible_name(os.fsdecode(folder))
        return os.fsencode(name) if isinstance(folder, bytes) else name

    def _diverted_names(self, path: Any) -> list[Any] | None:
        if self.view.untouched():
            return None
        entry = self.view.find(spell(path))
        if entry.direct or (not self.view.has_diverted(entry) and self._reaches(path, entry.place)):
            return None
        names = self.view.names_in(entry)
        as_bytes = not isinstance(path, int) and isinstance(os.fspath(path), bytes)
        return [os.fsencode(name) for name in names] if as_bytes else names

    @staticmethod
    def _reaches(path: Any, place: str) -> bool:
        """False where the path leads to a real folder only by way of a diverted link or folder."""
        try:
            return os.path.samestat(posix.stat(path), posix.stat(place))
        except OSError:
            return not present(place)

    def listdir(self, real: Function, path: Any = None) -> Any:
        names = self._diverted_names("." if path is None else path)
        return real(path) if names is None else names

    def scandir(self, real: Function, path: Any = None) -> Any:
        folder = "." if path is None else path
        names = self._diverted_names(folder)
        if names is None:
            return real(path)
        base = self.view.find(spell(folder)).name
        return Listing([ViewEntry(folder, name, os.path.join(base, os.fsdecode(name))) for name in names])


def open_through_os(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def open_file(real: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
    # With an opener, the file object keeps the name that the script gave it.
    if len(args) < 7 and kwargs.get("opener") is None:
        kwargs["opener"] = open_through_os
    return real(file, *args, **kwargs)


def diverted_file_class(real: Any) -> Any:
    class SameInstances(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(real, metaclass=SameInstances):  # type: ignore[misc]
        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
            super().__init__(file, mode, closefd, opener or open_through_os)

    return FileIO


def divert_files(view: View, mounted: bool) -> None:
    operations = Operations(view, mounted)
    handlers: list[tuple[str, Function]] = [
        ("stat chdir getxattr listxattr statvfs", operations.read),
        ("lstat readlink", functools.partial(operations.read, follow=False)),
        ("access", operations.access),
        ("open", operations.open),
        ("truncate", operations.truncate),
        ("mkdir", operations.mkdir),
        ("symlink", operations.symlink),
        ("link", operations.link),
        ("unlink remove", operations.unlink),
        ("rmdir", operations.rmdir),
        ("rename replace", operations.rename),
        ("chmod chown utime setxattr removexattr", operations.set_attribute),
        ("getcwd getcwdb", operations.getcwd),
        ("listdir", operations.listdir),
        ("scandir", operations.scandir),
    ]
    wraps: dict[int, Function] = {id(builtins.open): _handled_by(open_file), id(io.FileIO): diverted_file_class}
    for names, handler in handlers:
        wraps.update({id(getattr(os, name)): _handled_by(handler) for name in names.split() if hasattr(os, name)})
    # Wherever they are held already: a .pth file may have imported anything.
    holders: dict[str, Any] = {f"{name}:": module for name, module in sys.modules.items() if name not in _SPARED}
    holders["pathlib:_NormalAccessor."] = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # Python 3.9
    for prefix, holder in holders.items():
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if id(value) in wraps:
                patch("trial", prefix + name, wraps[id(value)])
                if vars(holder)[name] is value:
                    raise RuntimeError(f"{prefix}{name} cannot be replaced")


def _handled_by(handler: Function) -> Function:
    return lambda real: lambda *args, **kwargs: handler(real, *args, **kwargs)
