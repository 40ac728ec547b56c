"""Chooses what keeps a trial from changing the user's files, and sets each trial up with it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cpulaunch.errors import UserError
from cpulaunch.probe.root import Root, is_under, mount_of, read_mounts
from cpulaunch.trials import diversion, sandbox
from cpulaunch.trials.caches import BUILD_VARIABLES, INDUCTOR, own_cache, real_caches
from cpulaunch.trials.sandbox import SHARED_MEMORY

MOUNTS, LANDLOCK, NONE = "mounts", "landlock", "none"
RISK_FLAG = "--allow-unprotected"
# How an overlay fails on another owner's file, and when it renames an existing folder.
_OVERLAY_LIMIT = re.compile(r"Value too large for (defined )?data type|[Cc]ross-device link")
_REFUSALS = {
    MOUNTS: re.compile(r"Read-only file system|readonly database|unable to open database"),
    LANDLOCK: re.compile(r"Permission denied|readonly database|unable to open database"),
}
# What programs keep in /dev/shm to talk to each other. All else there is somebody's data.
_MESSAGES = re.compile(r"\.|sem\.|torch_\d|psm_|__KMP_|cpulaunch-|pulse-|lttng-|u\d+-|PostgreSQL\.|\w+_segment|ucx_")
_LONGEST_TEMP_DIR = 30  # multiprocessing puts sockets there, whose paths hold 108 bytes.


def _folders_named(argv: Iterable[str]) -> tuple[str, ...]:
    """The nearest existing folder of each word that may be a path. Looking also triggers an automount."""
    folders = set()
    for word in argv:
        path = os.path.realpath(word.rpartition("=")[2][:1000])
        while not os.path.isdir(path + "/."):
            path = os.path.dirname(path)
        folders.add(path)
    return tuple(sorted(folders))


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(is_under(os.path.realpath(path), folder) for folder in folders)


@dataclass(frozen=True)
class Protection:
    kernel: str  # MOUNTS, LANDLOCK or NONE
    diverts: bool  # Whether the hook diverts Python's writes, outside `overlaid`.
    overlaid: tuple[str, ...] = ()  # Folders whose overlay is relied on. Under MOUNTS, those without are read-only.
    writable: tuple[str, ...] = ()  # The user's choice.
    caches: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()  # Where the script is likely to write.
    parent: str | None = None  # Of the trials' folders.
    automounts: bool = False  # Whether they arrive during a trial. Landlock then guards them.
    misses_automounts: bool = False  # Without Landlock, one that a trial asks for is there from the next trial on.
    staged: str = ""  # A file of the user's in /dev/shm. Landlock can then only close all of that folder.

    @property
    def notice(self) -> str:
        diverted = "what they write from Python is diverted and thrown away"
        real = ["the network (uploads, job submissions)", "download and build caches", *map(repr, self.writable)]
        if self.kernel == NONE:
            how = f"{diverted}, but the kernel protects nothing here"
            real[:0] = ["ALL OTHER WRITES (a shell's, other programs', native libraries', SQLite's ATTACH)"]
        elif self.kernel == LANDLOCK:
            how = f"{diverted}, and Landlock makes any other write fail"
            real += [] if self.staged else [f"other programs' writes to {SHARED_MEMORY}"]
        elif _is_within(".", self.overlaid):
            how = "an overlay mount takes what they write, from any program, and is thrown away"
            how += f"; other file systems are read-only to them, and there {diverted}" * self.diverts
        else:
            how = f"this folder is read-only to them: {diverted}; other writes go to a partial copy of it, or fail"
        return f"trials run your real script with CPULAUNCH_TRIAL=1; {how}. Not caught: {', '.join(real)}."

    def advice(self, line: str) -> str:
        """What to do, if this line of a trial's output tells of a write that the kernel refused."""
        if self.kernel == NONE or not _REFUSALS[self.kernel].search(line):
            return ""
        text = "; trials refuse a write that cannot be diverted, so skip it where CPULAUNCH_TRIAL is set"
        closed = f". Loader workers need {SHARED_MEMORY}, which is closed as it holds {self.staged!r}"
        return text + f"{closed}; {RISK_FLAG} opens it" * bool(self.staged)

    def diverting(self, traceback: str) -> Protection | None:
        """With more diverted, if that may mend this failure."""
        if self.overlaid and _OVERLAY_LIMIT.search(traceback):
            return replace(self, diverts=True, overlaid=())
        return replace(self, diverts=True) if not self.diverts and _REFUSALS[MOUNTS].search(traceback) else None

    @property
    def real_paths(self) -> tuple[str, ...]:
        return (*self.writable, *self.caches)

    def new_folder(self) -> str:
        folder = os.path.realpath(tempfile.mkdtemp(prefix="cpulaunch-", dir=self.parent))
        for name in ("out", "tmp"):
            os.mkdir(f"{folder}/{name}")
        return folder

    def variables(self, folder: str, environ: Mapping[str, str]) -> dict[str, str]:
        own = own_cache(environ)
        for cache in self.caches:
            # The kernel can allow only what exists. Ours is shared at once, for the verdicts of --fast.
            if cache == own or (self.diverts and not _is_within(cache, (os.getcwd(), *self.overlaid))):
                with contextlib.suppress(OSError):
                    os.makedirs(cache, exist_ok=True)
        if not self.diverts:
            return {}
        real = [path for path in self.real_paths if self.kernel == NONE or os.path.exists(path)]
        variables = diversion.variables(folder, real, self.overlaid, self.kernel == MOUNTS, environ)
        builds = {name: environ.get(name) for name in BUILD_VARIABLES}
        if not _is_within(temp := environ.get("TMPDIR") or tempfile.gettempdir(), self.overlaid):
            variables["TMPDIR"] = diversion.private_temp_dir(folder, temp)
            builds[INDUCTOR] = builds[INDUCTOR] or temp  # Its default lies there, and would not outlast the trial.
        for name, path in builds.items():
            if path and not _is_within(path, (*real, *self.overlaid)):
                variables[name] = os.path.join(own, name.lower())
                with contextlib.suppress(OSError):
                    os.makedirs(variables[name], exist_ok=True)
        return variables

    def confine(self, folder: str) -> list[str]:
        """To be called in the trial's first process. Returns the folders that have an overlay."""
        real, overlaid = [folder, *filter(os.path.exists, self.real_paths)], []
        if self.kernel == MOUNTS:
            overlaid = sandbox.mount_over(folder, real, self.wanted, self.automounts)
        if self.kernel == LANDLOCK or self.automounts:
            copy = [os.getcwd()] if os.path.isdir(f"{folder}/copy") else []
            sandbox.allow_writes_only_in([*overlaid, *copy, *real, *([] if self.staged else [SHARED_MEMORY])])
        return overlaid

    def remove_folder(self, folder: str) -> None:
        """A writable path that did not exist could not be left real, and so is moved into place now."""
        for parent, names, _ in os.walk(folder):
            for path in (f"{parent}/{name}" for name in names if not os.path.islink(f"{parent}/{name}")):
                with contextlib.suppress(OSError):
                    os.chmod(path, os.stat(path).st_mode | 0o700)  # The overlay's own have no rights at all.
        for path in [path for path in self.real_paths if not os.path.lexists(path)]:
            for made in filter(os.path.exists, (f"{folder}/{layer}{path}" for layer in ("upper", "copy", "mirror"))):
                with contextlib.suppress(OSError):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    if os.path.isdir(made):
                        shutil.copytree(made, path, symlinks=True, copy_function=shutil.move, dirs_exist_ok=True)
                    else:
                        shutil.move(made, path)
        shutil.rmtree(folder, ignore_errors=True)


def _tried(protection: Protection) -> Protection | None:
    """With what it overlays, if a trial could start under it. Tried in a child, as hosts forbid it in many ways."""

    def check() -> None:
        os.write(1, b"\0".join(map(os.fsencode, protection.confine(folder))))
        os._exit(0)

    try:
        folder = protection.new_folder()
    except OSError:
        return None
    try:
        answer = subprocess.check_output(["true"], preexec_fn=check)
    except subprocess.SubprocessError:
        return None
    finally:
        protection.remove_folder(folder)
    return replace(protection, overlaid=tuple(filter(None, os.fsdecode(answer).split("\0"))))


def _by_mounts(base: Protection) -> Protection | None:
    mounts = read_mounts(Root())
    autofs = any(mount.kind == "autofs" and not is_under(mount.point, "/proc") for mount in mounts)
    guarded = autofs and bool(sandbox.landlock_version())
    base = replace(base, kernel=MOUNTS, automounts=guarded, misses_automounts=autofs and not guarded)
    # The upper layer cannot lie on the network, nor on a container's own overlay.
    parents = filter(sandbox.can_be_layer, dict.fromkeys((base.parent or "/tmp", "/tmp", SHARED_MEMORY)))
    tried = (_tried(replace(base, parent=parent)) for parent in parents)
    found = next((one for one in tried if one and set(one.overlaid) - {SHARED_MEMORY}), None)
    if found is None:
        return _tried(base)
    # A folder that holds a mount point has no overlay either. Many do, such as /, but few are written to.
    needed = [os.getcwd(), tempfile.gettempdir()]
    needed += [path for path in base.wanted if (on := mount_of(path, mounts)) and on.kind not in sandbox.OVERLAY_TYPES]
    bare = (path for path in needed if not _is_within(path, (*found.overlaid, *sandbox.KERNEL)))
    return replace(found, diverts=any(map(sandbox.is_mounted_writable, bare)))


def _staged_data() -> str:
    names = (name for name in Root().names(SHARED_MEMORY) if not _MESSAGES.match(name))
    return next((name for name in names if os.access(f"{SHARED_MEMORY}/{name}", os.W_OK)), "")


def choose_protection(
    writable: Sequence[str], argv: Sequence[str], environ: Mapping[str, str], accepts_risk: bool = False
) -> Protection:
    """The strongest that this host allows. `argv` is the command line, whose paths the script may write to."""
    if sys.platform == "win32":
        raise UserError("trials cannot protect your files on Windows; run compare and tune under WSL")
    temp = tempfile.gettempdir()
    paths = [value for value in environ.values() if value.startswith("/") and ":" not in value]
    in_use = _folders_named([".", temp, os.path.expanduser("~"), *argv[:1000]])
    weakest = Protection(
        NONE,
        diverts=True,
        writable=tuple(os.path.realpath(os.path.expanduser(path)) for path in writable),
        caches=real_caches(environ, in_use),
        wanted=(*in_use, *_folders_named(paths)),
        parent=temp if len(temp) <= _LONGEST_TEMP_DIR else "/tmp",
    )
    found = _by_mounts(weakest) if sys.platform == "linux" else None
    if not found and sandbox.landlock_version():
        found = _tried(replace(weakest, kernel=LANDLOCK, staged="" if accepts_risk else _staged_data()))
    if not (found or accepts_risk):
        raise UserError(
            "this host allows neither user namespaces nor Landlock, so trials could change your files, as through a "
            f"shell or a native library; work on a copy or another node, or accept that with {RISK_FLAG}"
        )
    return found or weakest
