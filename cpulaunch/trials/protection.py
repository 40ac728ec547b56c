"""Chooses what keeps a trial from changing the user's files, and sets each trial up with it."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cpulaunch.errors import UserError
from cpulaunch.probe.root import Root, is_under, read_mounts
from cpulaunch.trials import diversion, sandbox

OVERLAY, LANDLOCK, NONE = "overlay", "landlock", "none"
_NOTICES = {
    OVERLAY: "an overlay mount takes all that they write, from any program, and is thrown away. Not caught:",
    LANDLOCK: "this host allows no overlay mount, so what they write from Python is diverted and thrown away, "
    "and Landlock makes any other write fail. Not caught:",
    NONE: "this host allows neither an overlay mount nor Landlock, so only what they write from Python is thrown away. "
    "Not caught: a shell's > and >>, programs other than rm, mv, cp and tee, native libraries such as LMDB,",
}
# How a write fails next to a mount point, on another owner's file, and when it renames an existing folder.
OVERLAY_LIMIT = re.compile(r"Read-only file system|Value too large for (defined )?data type|[Cc]ross-device link")
_LONGEST_TEMP_DIR = 30  # multiprocessing puts sockets there, whose paths hold 108 bytes.


def _shared_caches(environ: Mapping[str, str]) -> list[str]:
    """Downloads and compiled kernels are no checkpoints, and every trial would pay for them again."""
    home = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [f"{home}/{name}" for name in ("huggingface", "torch", "torch_extensions", "matplotlib", "cpulaunch")]
    named = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    folders += [environ[name] for name in named if environ.get(name)]
    for name, parts in ("HF_HOME", ("hub", "datasets", "modules", "xet")), ("TORCH_HOME", ("hub",)):
        folders += [os.path.join(environ[name], part) for part in parts if environ.get(name)]
    with contextlib.suppress(KeyError, OSError):
        folders.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return folders


def _folders_named(argv: Iterable[str]) -> tuple[str, ...]:
    """The nearest existing folder of each word that may be a path. Looking also triggers an automount."""
    folders = set()
    for word in argv:
        path = os.path.realpath(word.rpartition("=")[2][:1000])
        while not os.path.isdir(path + "/."):
            path = os.path.dirname(path)
        folders.add(path)
    return tuple(sorted(folders))


@dataclass(frozen=True)
class Protection:
    kernel: str  # OVERLAY, LANDLOCK or NONE
    diverts: bool  # Whether the hook diverts Python's writes too.
    writable: tuple[str, ...] = ()  # The user's choice.
    caches: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()  # Where the script is likely to write.
    parent: str | None = None  # Of the trials' folders.
    has_automounts: bool = False  # What is mounted during a trial gets no overlay.

    @property
    def notice(self) -> str:
        text = f"trials run your real script with CPULAUNCH_TRIAL=1; {_NOTICES[self.kernel]}"
        text += " /dev/shm and the network (uploads, job submissions)."
        partly = self.kernel == OVERLAY and self.diverts
        return text + " Some folders here can have no overlay, so Python's writes are diverted too." * partly

    @property
    def real_paths(self) -> tuple[str, ...]:
        return (*self.writable, *self.caches)

    def new_folder(self) -> str:
        folder = os.path.realpath(tempfile.mkdtemp(prefix="cpulaunch-", dir=self.parent))
        for name in ("out", "tmp"):
            os.mkdir(f"{folder}/{name}")
        for cache in self.caches if self.kernel == LANDLOCK else ():
            with contextlib.suppress(OSError):  # Landlock can allow only what exists.
                os.makedirs(cache, exist_ok=True)
        return folder

    def variables(self, folder: str, environ: Mapping[str, str]) -> dict[str, str]:
        if not self.diverts:
            return {}
        real = [path for path in self.real_paths if self.kernel != LANDLOCK or os.path.exists(path)]
        return diversion.variables(folder, real, self.kernel != NONE, environ)

    def confine(self, folder: str) -> list[str]:
        """To be called in the trial's first process. Returns the folders that have an overlay."""
        real, covered = [folder, *filter(os.path.exists, self.real_paths)], []
        if self.kernel == OVERLAY:
            covered = sandbox.mount_overlays(folder, real, self.wanted)
        if self.kernel == LANDLOCK or (self.has_automounts and sandbox.landlock_version()):
            sandbox.allow_writes_only_in([*covered, *real])
        return covered

    def remove_folder(self, folder: str) -> None:
        """A writable path that did not exist could not be left real, and so is moved into place now."""
        for parent, names, _ in os.walk(folder):
            for path in (f"{parent}/{name}" for name in names if not os.path.islink(f"{parent}/{name}")):
                with contextlib.suppress(OSError):
                    os.chmod(path, os.stat(path).st_mode | 0o700)  # The overlay's own have no rights at all.
        for path in self.real_paths:
            for made in (f"{folder}/upper{path}", f"{folder}/mirror{path}"):
                if os.path.exists(made) and not os.path.lexists(path):
                    with contextlib.suppress(OSError):
                        os.makedirs(os.path.dirname(path), exist_ok=True)
                        shutil.move(made, path)
        shutil.rmtree(folder, ignore_errors=True)


def _works(protection: Protection, folders: Sequence[str] = ()) -> bool:
    """Whether a trial could start, and write in these folders. Tried in a child, as hosts forbid it in many ways."""

    def check() -> None:
        covered = protection.confine(folder)
        # Where the upper layer is unfit, the kernel may mount an overlay read-only.
        mounted = protection.kernel != OVERLAY or any(map(_is_mounted_writable, covered))
        os._exit(0 if mounted and all(map(_is_mounted_writable, folders)) else 1)

    try:
        folder = protection.new_folder()
    except OSError:
        return False
    try:
        subprocess.run(["true"], preexec_fn=check, check=True)
    except subprocess.SubprocessError:
        return False
    finally:
        protection.remove_folder(folder)
    return True


def _is_mounted_writable(path: str) -> bool:
    return not os.statvfs(path).f_flag & os.ST_RDONLY


def choose_protection(writable: Sequence[str], argv: Sequence[str], environ: Mapping[str, str]) -> Protection:
    """The strongest that this host allows. `argv` is the command line, whose paths the script may write to."""
    if sys.platform == "win32":
        raise UserError("trials cannot protect your files on Windows; run compare and tune under WSL")
    temp = tempfile.gettempdir()
    paths = [value for value in environ.values() if value.startswith("/") and ":" not in value]
    weakest = Protection(
        NONE,
        diverts=True,
        writable=tuple(os.path.realpath(os.path.expanduser(path)) for path in writable),
        caches=tuple(map(os.path.realpath, _shared_caches(environ))),
        wanted=_folders_named([".", temp, *argv[:1000], *paths]),
        parent=temp if len(temp) <= _LONGEST_TEMP_DIR else "/tmp",
    )
    if sys.platform != "linux":
        return weakest
    automounts = any(mount.kind == "autofs" and not is_under(mount.point, "/proc") for mount in read_mounts(Root()))
    diverts = automounts and not sandbox.landlock_version()
    # The upper layer cannot lie on NFS, nor on a container's own overlay.
    for parent in dict.fromkeys((weakest.parent, "/tmp", sandbox.SHARED_MEMORY)):
        overlay = replace(weakest, kernel=OVERLAY, diverts=diverts, parent=parent, has_automounts=automounts)
        if _works(overlay, list(filter(_is_mounted_writable, (os.getcwd(), temp)))):
            return overlay
        if _works(overlay):  # A folder that holds a mount point can only be made read-only.
            return replace(overlay, diverts=True)
    landlock = replace(weakest, kernel=LANDLOCK)
    return landlock if sandbox.landlock_version() and _works(landlock) else weakest
