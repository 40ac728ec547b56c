"""Finds a job's processes, and ties their lives to their parent's."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from cpulaunch.probe.root import Root

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_UNKILLABLE_SECONDS = 10.0
_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?( \(deleted\))?", re.IGNORECASE)
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox"}
# Python programs that only wait for the real one.
_RUNNERS = {"conda", "mamba", "poetry", "pipenv", "pdm", "hatch"}


class Process(NamedTuple):
    parent: int
    session: int


Table = dict[int, Process]


def process_table() -> Table:
    """Every living process. Zombies are left out."""
    table = {}
    if not sys.platform.startswith("linux"):
        import psutil

        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    table[process.pid] = Process(process.ppid(), os.getsid(process.pid))
        return table
    root = Root()
    for pid in root.numbered("/proc", ""):
        fields = (root.text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
        # A process whose first thread has ended looks like a zombie while the others run.
        if len(fields) > 17 and (fields[0] not in "ZX" or fields[17] not in ("0", "1")):
            table[pid] = Process(int(fields[1]), int(fields[3]))
    return table


def _children_of(table: Table) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, process in table.items():
        children.setdefault(process.parent, []).append(pid)
    return children


def descendants(pid: int, table: Table | None = None) -> list[int]:
    children = _children_of(process_table() if table is None else table)
    found = children.pop(pid, [])
    for member in found:
        found.extend(children.pop(member, []))
    return found


def _program(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    if not sys.platform.startswith("linux"):
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).name()
    return ""


def _is_script(pid: int) -> bool:
    if (Root().text(f"/proc/{pid}/comm") or "").startswith("cpulaunch-"):  # the processes of --watch
        return False
    words = (Root().text(f"/proc/{pid}/cmdline") or "").split("\0")[:2]
    return bool(_PYTHON.fullmatch(_program(pid))) and _RUNNERS.isdisjoint(map(os.path.basename, words))


def pythons_of(pid: int, table: Table | None = None) -> list[int]:
    """The topmost Pythons at or below `pid`, and those that it left behind in its session."""
    table = process_table() if table is None else table
    children = _children_of(table)
    session = {member for member, process in table.items() if process.session == pid}
    pending = [pid] if pid in table else [member for member in session if table[member].parent not in session]
    found = []
    for member in pending:
        if _is_script(member):
            found.append(member)
        else:
            pending.extend(children.pop(member, []))
    return found


def signal_targets(pid: int, table: Table | None = None) -> list[int]:
    """Who should get a signal meant for the rank `pid`: its Python, not its wrapper or workers."""
    table = process_table() if table is None else table
    if pythons := pythons_of(pid, table):
        return pythons
    if pid not in table:
        return []
    # No Python yet, or another language. A shell acts on a signal only once its command has ended.
    commands = _children_of(table).get(pid, []) if is_shell(pid) else []
    return [pid, *commands]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def is_shell(pid: int) -> bool:
    """Works for a child that has ended, too, until it is reaped."""
    name = Root().text(f"/proc/{pid}/comm") or _program(pid)
    return name in _SHELLS or name.endswith(".sh")


def reap(shells: set[int] | None = None) -> Iterator[tuple[int, int]]:
    """The pid and wait status of each child that has ended. Those that were shells are added to `shells`."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid = -1
            if shells is not None and hasattr(os, "waitid"):
                if not (peeked := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                    return
                pid = peeked.si_pid
                shells.update([pid] if is_shell(pid) else [])
            pid, status = os.waitpid(pid, os.WNOHANG)
            if not pid:
                return
            yield pid, status


def kill_descendants(sparing: Collection[int] = ()) -> None:
    """Repeats until none is left, since one may fork meanwhile. Gives up on those stuck in the kernel."""
    deadline = time.monotonic() + _UNKILLABLE_SECONDS
    while time.monotonic() < deadline:
        table = {pid: process for pid, process in process_table().items() if pid not in sparing}
        left = descendants(os.getpid(), table)
        if not left:
            return
        send(left, signal.SIGKILL)
        time.sleep(0.005)


def _prctl(option: int, value: int) -> None:
    if sys.platform.startswith("linux"):
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def shell_status(wait_status: int) -> int:
    """An exit status as a shell gives it: 128 + the signal, for a death by signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return 128 - code if code < 0 else code
