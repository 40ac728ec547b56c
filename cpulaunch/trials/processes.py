"""The processes of one trial: pausing them together, what they use, and their end."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection

import psutil

from cpulaunch.probe.root import Root
from cpulaunch.process import tree

# Elsewhere nothing would end a paused process once cpulaunch has been killed.
CAN_PAUSE = sys.platform == "linux"
# These only remove shared memory once the others are gone, and then leave by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_F_SETSIG = 10


def _kill_when_closed(group: int) -> tuple[int, ...]:
    """A pipe that has the kernel kill a process group as soon as either end closes, as it does when we die.

    That needs no helper process, which `kill -9` could hit too.
    """
    import fcntl

    ends = os.pipe()
    for end in ends if CAN_PAUSE else ():
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def hold_lock(path: str) -> int:
    """The hook ends each Python of the trial once this descriptor is closed."""
    import fcntl

    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # Where there are no locks, the hook's wait fails too.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _is_runnable(task: str) -> bool:
    return (Root().text(f"{task}/stat") or "").rpartition(")")[2].split()[:1] == ["R"]


def _wait_for_end(pids: Collection[int], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(tree.parent(pid) is not None for pid in pids) and time.monotonic() < deadline:
        time.sleep(0.005)


class Processes:
    def __init__(self) -> None:
        self._known: set[psutil.Process] = set()  # psutil tells a process from a later one with its pid.
        self._groups: dict[int, tuple[int, ...]] = {}
        self.pids: list[int] = []  # Parents come before their children.

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._known.add(psutil.Process(pid))

    def refresh(self) -> None:
        """Processes are remembered, so that they are still known once their parent has gone."""
        parents = {process.pid: tree.parent(process.pid) for process in self._known if process.is_running()}
        snapshot, groups = tree.Snapshot(), set()
        tops = [pid for pid, parent in parents.items() if parent is not None and parent not in parents]
        self.pids = list(dict.fromkeys(pid for top in tops for pid in (top, *snapshot.descendants(top))))
        self._known = {process for process in self._known if process.pid in parents}
        for pid in self.pids:
            with contextlib.suppress(OSError):
                groups.add(os.getpgid(pid))
            if pid not in parents:
                self.add(pid)
        self._groups.update({group: _kill_when_closed(group) for group in groups - set(self._groups)})
        for group in list(self._groups):
            try:
                os.killpg(group, 0)
            except OSError:
                self._release(group)

    def _release(self, group: int) -> None:
        for end in self._groups.pop(group):
            os.close(end)

    def send(self, number: int) -> None:
        """By process group, which a fork cannot escape."""
        tree.send([-group for group in self._groups], number)

    def are_waiting(self) -> bool:
        """Whether all sleep or wait for input. Threads that spin meanwhile, as OpenMP's do, are not at work."""
        if any(_is_runnable(f"/proc/{pid}") for pid in self.pids):
            return False
        for pid in self.pids:
            waits_in = Root().text(f"/proc/{pid}/wchan") or "0"
            may_wait_for_threads = "futex" in waits_in or waits_in == "0"
            threads = Root().names(f"/proc/{pid}/task") if may_wait_for_threads else ()
            if any(_is_runnable(f"/proc/{pid}/task/{thread}") for thread in threads):
                return False
        return True

    def resident_bytes(self) -> int:
        total = 0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                total += 0 if tree.is_ours(process.pid) else process.memory_info().rss
        return total

    def private_bytes(self, without: Collection[int]) -> int:
        """Of the other processes. Forked workers share most of their pages with their rank."""
        total = 0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                total += 0 if process.pid in without else process.memory_full_info().uss
        return total

    def kill(self, session: int) -> None:
        """Stops all first, so that none reacts to another's death: a wrapper would run its next line."""
        for pid in psutil.pids():  # Orphans that were never seen with a parent.
            with contextlib.suppress(OSError):
                if pid and os.getsid(pid) == session:
                    self.add(pid)
        stopped: set[int] = set()
        while True:
            self.refresh()
            self.send(signal.SIGSTOP)
            if stopped.issuperset(self.pids):
                break
            stopped.update(self.pids)
        cleaners = [pid for pid in self.pids if any(name in " ".join(tree.command(pid)[:6]) for name in _CLEANERS)]
        others = [pid for pid in self.pids if pid not in cleaners]
        tree.send(cleaners, signal.SIGCONT)
        tree.send(others[::-1], signal.SIGKILL)  # Children first: a group that loses its parent is woken.
        _wait_for_end(others, 30)  # Until their memory is free, the next trial would be measured against them.
        _wait_for_end(cleaners, 10)
        tree.send([pid for pid in cleaners if tree.parent(pid) is not None], signal.SIGKILL)
        for group in list(self._groups):
            self._release(group)
        for pid in others:  # Intel's and LLVM's OpenMP remove this file only at a regular exit.
            with contextlib.suppress(OSError):
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
