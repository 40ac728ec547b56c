"""Walks a job's processes, finds the one that trains, and ties their lives to their parent's.

Whatever has just ended reads as nothing. Only Linux is served without psutil, which is slow to import.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator

from cpulaunch._hook import MARKER
from cpulaunch._hook.core.safety import MAIN_PID
from cpulaunch.process import signals

LAUNCHER_NAME = "cpulaunch"  # as `ps` shows it; helpers are cpulaunch-SOMETHING
DETECTOR_COMMAND = ("cat", "-", "(signal detector)")

_LINUX = sys.platform.startswith("linux")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PF_FORKNOEXEC = 0x40
_UNKILLABLE_SECONDS = 10.0
_PYTHON = re.compile(r"(platform-)?(python|pypy)[\d.]*([a-z]{1,2}|-dbg)?( \(deleted\))?", re.IGNORECASE)
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox"}


def _read(pid: int, file: str) -> str:
    try:
        with open(f"/proc/{pid}/{file}", "rb", buffering=0) as stream:
            return os.fsdecode(stream.read())
    except OSError:
        return ""


def _stat(pid: int) -> list[str]:
    """The fields from the state on; none for a process that has ended."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    # A process whose first thread has ended looks like a zombie while the others run.
    return fields if len(fields) > 17 and (fields[0] not in "ZX" or fields[17] not in ("0", "1")) else []


def _ask_psutil(pid: int, attribute: str) -> object:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else getattr(process, attribute)()
    return None


def parent(pid: int) -> int | None:
    """None once the process has ended."""
    found = next(iter(_stat(pid)[1:]), None) if _LINUX else _ask_psutil(pid, "ppid")
    return None if found is None else int(str(found))


def name(pid: int) -> str:
    """On Linux also for a child that has ended, until it is reaped."""
    return _read(pid, "comm").rstrip("\n") if _LINUX else str(_ask_psutil(pid, "name") or "")


def command(pid: int) -> list[str]:
    words = _read(pid, "cmdline").rstrip("\0").split("\0") if _LINUX else _ask_psutil(pid, "cmdline")
    return words if isinstance(words, list) else [""]


def signal_mask(pid: int, field: str) -> frozenset[int]:
    """The signals of a field of /proc/PID/status: SigCgt for the handled ones, ShdPnd for the pending."""
    found = re.search(rf"^{field}:\s*(\w+)", _read(pid, "status"), re.MULTILINE)
    return frozenset(number for number in signals.RELAYED if found and int(found[1], 16) >> (number - 1) & 1)


def ancestors(pid: int) -> Iterator[int]:
    """Nearest first."""
    while pid := parent(pid) or 0:
        yield pid


class Snapshot:
    """Who is whose child. Where the kernel does not list children, all processes are read, once."""

    def __init__(self) -> None:
        self._scanned: dict[int | None, list[int]] | None = None
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            import psutil

            self._scanned = {}
            for pid in psutil.pids():
                self._scanned.setdefault(parent(pid), []).append(pid)

    def children(self, pid: int, sparing: Collection[int] = ()) -> list[int]:
        if self._scanned is not None:
            return [child for child in self._scanned.get(pid, []) if child != pid and child not in sparing]
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            return []
        listed = (int(child) for thread in threads for child in _read(pid, f"task/{thread}/children").split())
        return [child for child in listed if child not in sparing and _stat(child)]

    def descendants(self, pid: int, sparing: Collection[int] = ()) -> list[int]:
        """Parents before their children. What lies below a spared process is left out with it."""
        found = [pid]
        for member in found:
            found += self.children(member, sparing)
        return list(dict.fromkeys(found[1:]))


def descendants(pid: int, sparing: Collection[int] = ()) -> list[int]:
    return Snapshot().descendants(pid, sparing)


def job_processes(pid: int) -> list[int]:
    """`pid` and its descendants, parents first, without cpulaunch's own."""
    return [member for member in (pid, *descendants(pid)) if not is_ours(member)]


def is_ours(pid: int) -> bool:
    """Whether it is a launcher that supervises, or one of its helpers."""
    program = name(pid)
    return program.partition("-")[0] == LAUNCHER_NAME or (program == "cat" and tuple(command(pid)) == DETECTOR_COMMAND)


def is_shell(pid: int) -> bool:
    program = name(pid)
    return program in _SHELLS or program.endswith(".sh")


def _runs_a_python_script(pid: int) -> bool:
    """Not a worker, which another Python has forked or multiprocessing has spawned."""
    try:
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        program = name(pid)
    forked = any(int(flags) & _PF_FORKNOEXEC for flags in _stat(pid)[6:7])
    spawned = any(word.startswith("from multiprocessing.") for word in command(pid))
    return bool(_PYTHON.fullmatch(program)) and not forked and not spawned


def has_torch(pid: int) -> bool:
    return "/libtorch" in _read(pid, "maps")


def _is_nobodys_helper(pid: int) -> bool:
    """Whether it is known that what started it had built no model. The hook tells the helpers of one that has."""
    return MARKER in _read(pid, "maps") and f"\0{MAIN_PID}=" not in "\0" + _read(pid, "environ")


def _signs_of_training(pid: int) -> tuple[bool, bool]:
    """Whether it has loaded torch, and whether it handles a signal to save. Every Python handles INT."""
    handled = signal_mask(pid, "SigCgt") & signals.STOP_OR_WARNING - {signal.SIGINT}
    return has_torch(pid), bool(handled)


def training_processes(pid: int, snapshot: Snapshot | None = None) -> list[int]:
    """The Pythons at or below `pid` that train: neither their wrappers, nor their workers and helpers.

    A Python is a wrapper if a script below it shows more signs of training, or as many while it has itself no
    torch or no model. Another cpulaunch stands for its own job.
    """
    if name(pid) == LAUNCHER_NAME:
        return [pid]
    snapshot = snapshot or Snapshot()
    below = [found for child in snapshot.children(pid) for found in training_processes(child, snapshot)]
    if not _runs_a_python_script(pid):
        return below
    own = _signs_of_training(pid)
    signs = {found: (True, True) if is_ours(found) else _signs_of_training(found) for found in below}
    alike = [found for found in below if signs[found] == own and (not own[0] or _is_nobodys_helper(found))]
    return [found for found in below if signs[found] > own or found in alike] or [pid]


def signal_targets(pid: int, snapshot: Snapshot | None = None) -> list[int]:
    """Who should get a signal that is meant for the script which `pid` started."""
    snapshot = snapshot or Snapshot()
    # Without a Python, a shell's command too: the shell acts on a signal only once that has ended.
    return training_processes(pid, snapshot) or [pid, *(snapshot.children(pid) if is_shell(pid) else [])]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(sparing: Collection[int] = ()) -> None:
    """Repeats until none is left, since one may fork meanwhile. Gives up on those stuck in the kernel."""
    deadline = time.monotonic() + _UNKILLABLE_SECONDS
    while time.monotonic() < deadline and (left := descendants(os.getpid(), sparing)):
        send(left, signal.SIGKILL)
        time.sleep(0.005)


def rename(new_name: str) -> None:
    """What `ps` and `is_ours` see; 15 characters at most."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(new_name)


def _prctl(option: int, value: int) -> None:
    if _LINUX:
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_at_death_of(parent_pid: int, number: int) -> None:
    """The kernel sends it to this process when its parent dies; at once if that has happened already."""
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent_pid:
        os.kill(os.getpid(), number)
