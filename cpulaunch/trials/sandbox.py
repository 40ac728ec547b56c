"""Has the kernel keep this process and its descendants from changing files. Runs between fork and exec.

An overlay mount takes every write into a private folder. A read-only mount and Landlock can only make a write fail.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from cpulaunch.probe.root import Mount, Root, is_under, read_mounts

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE, _SLAVE = 1, 32, 0x1000, 0x4000, 0x40000, 0x80000
_LOCKED_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
KERNEL = ("/proc", "/sys", "/dev")
SHARED_MEMORY = "/dev/shm"
# A socket cannot be reached through an overlay, and these hold those of user lookups and schedulers.
_SERVICES = ("/run", "/var/lib/sss", "/var/spool")
_MOST_SIBLINGS = 64
# Of a writable copy. Each trial makes its own, and a data set must stay where its speed is real.
_MOST_ENTRIES, _MOST_IN_FOLDER, _MOST_BYTES, _LARGEST_FILE = 2000, 200, 32 << 20, 4 << 20
# With their numbers in statfs. Over GPFS, PanFS or OceanStor an overlay mounts, and then gives stale handles or a
# kernel panic. So no layer may lie on a type that is not listed here.
OVERLAY_TYPES = {
    **dict.fromkeys(("ext2", "ext3", "ext4"), 0xEF53),
    "xfs": 0x58465342,
    "btrfs": 0x9123683E,
    "tmpfs": 0x01021994,
    "overlay": 0x794C7630,
}

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _MAKE_OR_REMOVE, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000


def _call(function: str, *arguments: int | str | bytes | None) -> int:
    converted = (ctypes.c_long(a) if isinstance(a, int) else a and os.fsencode(a) for a in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def _handle(path: str) -> str:
    """A name that outlasts later mounts, and has no comma or colon to break a list of mount options."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def can_be_layer(folder: str) -> bool:
    """Asks the kernel, since the table of mounts also lists those that a later one hides."""
    status = ctypes.create_string_buffer(256)
    failed = ctypes.CDLL(None).statfs(os.fsencode(folder), status)
    return not failed and ctypes.c_uint32.from_buffer(status).value in OVERLAY_TYPES.values()


def is_mounted_writable(path: str) -> bool:
    return not os.statvfs(path).f_flag & os.ST_RDONLY


def _enter_namespaces() -> None:
    """Root needs no user namespace, and would lose its rights in one."""
    user, group = os.geteuid(), os.getegid()
    with contextlib.suppress(OSError):
        _call("unshare", _NEW_MOUNTS)
        return
    _call("unshare", _NEW_USER | _NEW_MOUNTS)
    for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
        Path("/proc/self", name).write_text(text)


def _coverable(folder: str, barriers: Collection[str], wanted: Collection[str]) -> Iterator[str]:
    """An overlay cannot span a mount point, so a folder that has one below it is covered by its subfolders."""
    if not any(other != folder and is_under(other, folder) for other in barriers):
        yield folder
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        children = [
            entry.path for entry in entries if entry.path not in barriers and entry.is_dir(follow_symlinks=False)
        ]
        for child in children:
            if len(children) <= _MOST_SIBLINGS or any(is_under(path, child) for path in wanted):
                yield from _coverable(child, barriers, wanted)


def _prepare_overlay(lower: str, upper: str, work: str, wanted: Iterable[str]) -> str:
    """Returns the mount's options."""
    # In a user namespace the kernel cannot copy up another owner's folder, so the likely ones are made here.
    for path in (lower, *(path for path in wanted if is_under(path, lower))):
        os.makedirs(upper + path, exist_ok=True)
        os.chmod(upper + path, os.stat(path).st_mode & 0o1777 | 0o700)
    os.makedirs(work)
    if not (can_be_layer(lower) and can_be_layer(upper)):
        raise OSError(errno.ENOTSUP, "no overlay on this type of file system", lower)
    return f"lowerdir={_handle(lower)},upperdir={_handle(upper + lower)},workdir={_handle(work)}"


def _mount_overlay(point: str, layers: str) -> bool:
    unprivileged = "4294967295" not in (Root().text("/proc/self/uid_map") or "4294967295")  # In a user namespace.
    # redirect_dir lets folders be renamed. volatile spares each trial's end a sync of the whole disk.
    mode = "userxattr" if unprivileged else "redirect_dir=on"
    for extra in f"{mode},volatile", mode:
        with contextlib.suppress(OSError):
            _call("mount", "overlay", point, "overlay", 0, f"{layers},{extra}")
            return is_mounted_writable(point)  # Where the upper layer is unfit, the kernel may mount it read-only.
    return False


def _mount_copy(point: str, copy: str, mounts: Collection[str]) -> None:
    """Puts a writable copy of a read-only folder's top in its place, for a wrapper's logs and new folders.

    Large files, crowded folders and other mounts are not copied but bound in as they are.
    """
    real, entries, room = _handle(point), _MOST_ENTRIES, _MOST_BYTES
    top = [entry.name for entry in islice(os.scandir(real), entries + 1)]
    if len(top) > entries and point != SHARED_MEMORY:
        return
    os.makedirs(copy)
    _call("mount", copy, point, None, _BIND, None)
    pending, entries = [f"/{name}" for name in top], entries - len(top)
    for name in pending:
        source, place = real + name, point + name
        with contextlib.suppress(FileNotFoundError, PermissionError):  # The script could not reach it either.
            status = os.lstat(source)
            is_folder, is_own = stat.S_ISDIR(status.st_mode), place not in mounts and os.access(source, os.R_OK)
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= min(room, _LARGEST_FILE)
            if stat.S_ISLNK(status.st_mode) or (is_small and is_own):
                shutil.copy2(source, place, follow_symlinks=False)
                room -= status.st_size
                continue
            Path(place).mkdir() if is_folder else Path(place).touch()
            if is_folder and is_own and "/." not in name:
                inside = [f"{name}/{entry.name}" for entry in islice(os.scandir(source), _MOST_IN_FOLDER + 1)]
                if len(inside) <= min(entries, _MOST_IN_FOLDER):
                    pending += inside
                    entries -= len(inside)
                    continue
            _call("mount", source, place, None, _BIND | _RECURSIVE, None)


def _make_read_only(mount: Mount) -> None:
    kept = sum(flag for name, flag in _LOCKED_FLAGS.items() if name in mount.options)
    try:
        _call("mount", None, mount.point, None, _REMOUNT | _BIND | _READ_ONLY | kept, None)
    except OSError as error:
        # EINVAL: another mount hides it. What this process cannot reach, the script cannot either.
        if error.errno not in (errno.EACCES, errno.ENOENT, errno.ESTALE, errno.ENOTCONN, errno.EINVAL):
            raise


def mount_over(folder: str, writable: Collection[str], wanted: Collection[str], automounts: bool) -> list[str]:
    """Writes go to `folder`/upper where an overlay can be mounted, and fail elsewhere. Returns what is overlaid.

    `writable` paths stay real. `wanted` are the folders in which the script is likely to write. With `automounts`,
    what the host mounts later arrives here too, unprotected.
    """
    here = os.getcwd()
    _enter_namespaces()
    _call("mount", None, "/", None, _RECURSIVE | (_SLAVE if automounts else _PRIVATE), None)
    if os.path.isdir(SHARED_MEMORY) and not os.path.ismount(SHARED_MEMORY):
        _call("mount", SHARED_MEMORY, SHARED_MEMORY, None, _BIND, None)
    mounts = {mount.point: mount for mount in read_mounts(Root())}
    barriers = {*mounts, *KERNEL, *filter(os.path.isdir, _SERVICES)}
    exposed = [
        mount
        for mount in mounts.values()
        if "ro" not in mount.options and mount.kind != "autofs"
        if not any(is_under(mount.point, other) for other in (*KERNEL, *writable))
    ]
    tops = [mount.point for mount in exposed if mount.kind in OVERLAY_TYPES and mount.point not in _SERVICES]
    options = {}
    for number, lower in enumerate(found for top in tops for found in _coverable(top, barriers, wanted)):
        if not any(is_under(lower, path) for path in writable):
            with contextlib.suppress(OSError):
                options[lower] = _prepare_overlay(lower, f"{folder}/upper", f"{folder}/work/{number}", wanted)
    real = {path: _handle(path) for path in sorted(writable)}
    overlaid = [lower for lower, layers in options.items() if _mount_overlay(lower, layers)]
    # Loader workers need to make files in /dev/shm, and users stage data there. Its upper layer is memory too.
    memory = f"{real[folder]}/shm"
    shared = mounts.get(SHARED_MEMORY) if not any(is_under(SHARED_MEMORY, path) for path in writable) else None
    if shared:
        status = os.statvfs(SHARED_MEMORY)
        os.mkdir(memory)
        _call("mount", "tmpfs", memory, "tmpfs", 0, f"size={status.f_bavail * status.f_frsize}")
        with contextlib.suppress(OSError):
            layers = _prepare_overlay(SHARED_MEMORY, f"{memory}/upper", f"{memory}/work", wanted)
            overlaid += [SHARED_MEMORY] * _mount_overlay(SHARED_MEMORY, layers)
    for path, handle in real.items():
        _call("mount", handle, path, None, _BIND | _RECURSIVE, None)
    for mount in (*exposed, *filter(None, [shared])):
        if mount.point not in overlaid:
            _make_read_only(mount)
    apart = {*barriers, *overlaid, *writable}
    if shared and SHARED_MEMORY not in overlaid:
        _mount_copy(SHARED_MEMORY, f"{memory}/copy", apart)
    if here != "/" and not any(is_under(here, path) for path in (*overlaid, *writable, *KERNEL)):
        _mount_copy(here, f"{folder}/copy{here}", apart)
    os.chdir(here)
    return overlaid


def landlock_version() -> int:
    """0 where there is none."""
    try:
        return _call("syscall", _CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def allow_writes_only_in(paths: Iterable[str]) -> None:
    version = landlock_version()
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _MAKE_OR_REMOVE | (_REFER if version >= 2 else 0)
    rules = _call("syscall", _CREATE_RULESET, struct.pack("=Q", on_folders), 8, 0)
    devices = (entry.path for entry in os.scandir("/dev") if entry.path != SHARED_MEMORY and not entry.is_symlink())
    rights = dict.fromkeys(("/proc", "/sys", *devices), on_files)
    rights.update({path: on_folders if os.path.isdir(path) else on_files for path in paths})
    for path in filter(os.path.exists, rights):
        descriptor = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights[path], descriptor), 0)
        os.close(descriptor)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)
