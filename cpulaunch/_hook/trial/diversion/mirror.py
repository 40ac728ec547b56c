"""A copy-on-write view of the file system, kept in Python.

Whatever the script writes lands in a private mirror tree. The state lives on disk, so ranks and loader
workers share one view. Inside the mirror, a marker file hides a real name that was deleted or replaced,
and a borrowed link stands for a real file that was renamed, which spares copying a large checkpoint.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import zlib
from collections.abc import Iterable

# Bound before the patches go in: this module works on the real file system.
from io import FileIO
from os import access, chmod, getcwd, listdir, lstat, mkdir, readlink, rename, rmdir, symlink, unlink
from typing import NamedTuple

HIDES = ".cpulaunch-hides-"
BORROWED = "/./././"  # No program spells a link target this way, and the kernel still follows it.
COPY_LIMIT = 1 << 30
MAX_LINKS = 40


class Entry(NamedTuple):
    name: str  # The absolute path as the script sees it, with links resolved.
    place: str  # Where the content is, or would be looked for.
    hidden: bool = False  # The real file of this name is no longer part of the view.
    direct: bool = False  # Not protected: operations go to the real file.


def fail(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def present(path: str) -> bool:
    try:
        lstat(path)
    except OSError:
        return False
    return True


def mode_of(path: str) -> int:
    try:
        return lstat(path).st_mode
    except OSError:
        return 0


def link_target(path: str) -> str | None:
    try:
        return readlink(path)
    except OSError:
        return None


def marker_for(name: str) -> str:
    raw = os.fsencode(name)
    return f"{HIDES}{zlib.crc32(raw):08x}{zlib.adler32(raw):08x}{raw[-40:].hex()}"


def make_folders(path: str) -> None:
    if not present(path):
        make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):  # Another rank was quicker.
            mkdir(path)


class View:
    def __init__(self, mirror: str, unprotected: Iterable[str], overlaid: Iterable[str]) -> None:
        self.mirror = mirror
        self._overlaid = tuple(folder + "/" for folder in overlaid)
        self._unprotected = tuple(folder.rstrip("/") + "/" for folder in unprotected) + self._overlaid
        self._folder_links: dict[str, str | None] = {}

    def untouched(self) -> bool:
        return not access(self.mirror, os.F_OK)

    def visible_name(self, path: str) -> str:
        """Undo the mirror's prefix, which shows in the working directory and behind descriptors."""
        return path[len(self.mirror) :] if path.startswith(self.mirror + "/") else path

    def find(self, path: str, follow: bool = True) -> Entry:
        """Resolve a path one name at a time, as the kernel would if the view were real."""
        if not path:
            raise fail(errno.ENOENT, path)
        absolute = path if path.startswith("/") else f"{self.visible_name(getcwd())}/{path}"
        pending = self.visible_name(absolute).split("/")[::-1]
        trail = [("", "/", False, not self.untouched())]
        links = 0
        while pending:
            part = pending.pop()
            if part == ".." and len(trail) > 1:
                trail.pop()
            if part in ("", ".", ".."):
                continue
            parent, _, hidden, mirrored = trail[-1]
            name = f"{parent}/{part}"
            if name == "/proc":  # Its links are the kernel's own, and cannot be followed by their text.
                whole = "/".join([name, *reversed(pending)])
                return Entry(whole, whole, direct=True)
            if mirrored:
                hidden = hidden or access(f"{self.mirror}{parent}/{marker_for(part)}", os.F_OK)
                mirrored = present(self.mirror + name)
            place = self.mirror + name if mirrored or hidden else name
            target = self._link_at(place, cache=bool(pending) and place == name)
            if target is not None and target.startswith(BORROWED):
                place, target = target[len(BORROWED) - 1 :], None
            if target is None or not (follow or pending):
                trail.append((name, place, hidden, mirrored))
                continue
            links += 1
            if links > MAX_LINKS:
                raise fail(errno.ELOOP, path)
            if target.startswith("/"):
                del trail[1:]
            pending.extend(target.split("/")[::-1])
        name, place, hidden, mirrored = trail[-1]
        name = name or "/"
        if (name + "/").startswith(self._unprotected):
            return Entry(name, name, direct=True)
        if mirrored and not hidden and stat.S_ISDIR(mode_of(name)):
            place = name  # A real folder that merely has diverted files in it.
        return Entry(name, place, hidden)

    def _link_at(self, place: str, cache: bool) -> str | None:
        # Asking a network file system about every folder of every sample would slow the loader.
        if not cache:
            return link_target(place)
        if place not in self._folder_links:
            self._folder_links[place] = link_target(place)
        return self._folder_links[place]

    def for_reading(self, path: str, follow: bool = True) -> str:
        return path if self.untouched() else self.find(path, follow).place

    def for_writing(self, path: str, flags: int = os.O_WRONLY | os.O_CREAT | os.O_TRUNC) -> str:
        """The private file to open with these flags, holding the old content where they keep it."""
        entry = self.find(path, follow=not flags & os.O_EXCL)
        mode = mode_of(entry.place)
        if entry.direct or (mode and not stat.S_ISREG(mode)):
            return entry.place
        if not mode:
            return self._new(entry, path) if flags & os.O_CREAT else entry.place
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise fail(errno.EEXIST, path)
        private = self.mirror + entry.name
        if entry.place != private:
            make_folders(os.path.dirname(private))
            self._copy(entry.place, private, flags)
        return private

    def _copy(self, source: str, private: str, flags: int) -> None:
        status = lstat(source)
        size = 0 if flags & os.O_TRUNC else status.st_size
        only_appends = flags & os.O_APPEND and not flags & os.O_RDWR
        if size > COPY_LIMIT and not only_appends:
            reason = "over 1 GiB, too large for a trial to copy; open it read-only, or name a data set with --writable"
            raise OSError(errno.EFBIG, reason, source)
        draft = f"{os.path.dirname(private)}/{HIDES}draft-{os.urandom(6).hex()}"
        with FileIO(draft, "w") as copy:
            if size > COPY_LIMIT:
                copy.truncate(size)
            elif size:
                with FileIO(source) as original:
                    while chunk := original.read(1 << 20):
                        copy.write(chunk)
        chmod(draft, stat.S_IMODE(status.st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        if stat.S_ISREG(mode_of(private)):  # Another rank copied it meanwhile, and may be writing to it.
            unlink(draft)
        else:
            rename(draft, private)

    def for_creating(self, path: str) -> str:
        """The place for a new folder, link or node."""
        entry = self.find(path.rstrip("/") or "/", follow=False)
        if present(entry.place):
            raise fail(errno.EEXIST, path)
        return entry.place if entry.direct else self._new(entry, path)

    def _new(self, entry: Entry, path: str) -> str:
        parent = mode_of(self.find(os.path.dirname(entry.name)).place)
        if not stat.S_ISDIR(parent):
            raise fail(errno.ENOTDIR if parent else errno.ENOENT, path)
        make_folders(os.path.dirname(self.mirror + entry.name))
        return self.mirror + entry.name

    def is_real(self, entry: Entry) -> bool:
        """Whether changing the entry's place would change a protected file."""
        return not entry.direct and self.visible_name(entry.place) == entry.place

    def has_diverted(self, entry: Entry) -> bool:
        return entry.hidden or present(self.mirror + entry.name)

    def names_in(self, entry: Entry) -> list[str]:
        names = listdir(entry.place)
        private = self.mirror + entry.name
        if entry.direct or not present(private):
            return names
        own = set(listdir(private))
        kept = [name for name in names if name not in own and marker_for(name) not in own]
        return kept + sorted(name for name in own if not name.startswith(HIDES))

    def remove(self, path: str, folder: bool) -> None:
        entry = self.find(path.rstrip("/") or "/", follow=False)
        mode = mode_of(entry.place)
        if entry.direct or not mode:
            (rmdir if folder else unlink)(entry.place)
        elif folder != stat.S_ISDIR(mode):
            raise fail(errno.ENOTDIR if folder else errno.EISDIR, path)
        elif folder and self.names_in(entry):
            raise fail(errno.ENOTEMPTY, path)
        else:
            self._drop(entry)

    def _drop(self, entry: Entry) -> None:
        self._hide(entry)
        private = self.mirror + entry.name
        if stat.S_ISDIR(mode_of(private)):
            for marker in listdir(private):
                unlink(f"{private}/{marker}")
            rmdir(private)
        elif present(private):
            unlink(private)

    def _hide(self, entry: Entry) -> None:
        if not entry.hidden and present(entry.name):
            parent, name = os.path.split(self.mirror + entry.name)
            make_folders(parent)
            FileIO(f"{parent}/{marker_for(name)}", "w").close()

    def move(self, source: str, destination: str) -> None:
        old = self.find(source.rstrip("/") or "/", follow=False)
        new = self.find(destination.rstrip("/") or "/", follow=False)
        if old.direct and new.direct:
            return rename(old.place, new.place)
        mode, replaced = mode_of(old.place), mode_of(new.place)
        if not mode:
            raise fail(errno.ENOENT, source)
        if old.name == new.name:
            return None
        if new.name.startswith(old.name + "/"):
            raise fail(errno.EINVAL, source)
        if replaced and stat.S_ISDIR(mode) != stat.S_ISDIR(replaced):
            raise fail(errno.ENOTDIR if stat.S_ISDIR(mode) else errno.EISDIR, destination)
        if stat.S_ISDIR(replaced) and self.names_in(new):
            raise fail(errno.ENOTEMPTY, destination)
        # Only the trial's own temporary files really move: the mirror is deleted with all that is in it.
        temporary = old.name.startswith(os.path.dirname(self.mirror) + "/")
        if new.direct or (old.name.startswith(self._overlaid) and not temporary):
            raise fail(errno.EXDEV, destination)  # shutil.move then copies and deletes, which is diverted.
        target = self._new(new, destination)
        if not temporary:
            self._borrow(old)
        if not old.direct:
            self._hide(old)
        if stat.S_ISDIR(replaced):
            self._drop(new)
        self._hide(new)
        return rename(old.place if temporary else self.mirror + old.name, target)

    def _borrow(self, entry: Entry) -> None:
        """Give everything at or under the entry a name in the mirror, so that one rename moves it all."""
        private = self.mirror + entry.name
        if stat.S_ISDIR(mode_of(entry.place)):
            make_folders(private)
            for name in self.names_in(entry):
                self._borrow(self.find(f"{entry.name}/{name}", follow=False))
        elif not present(private):
            make_folders(os.path.dirname(private))
            self.lend(entry.place, private)

    def lend(self, real: str, private: str) -> None:
        symlink(link_target(real) or BORROWED + real[1:], private)
