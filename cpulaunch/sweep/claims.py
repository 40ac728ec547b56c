"""Mutual exclusion on any shared file system: locks may stay on one node, but only one node can create a file.

The claim on NAME is the file NAME.0. Its owner touches it as a heartbeat, and removes it when done. That of a dead
owner is never removed, since two who saw it dead would remove each other's. It is dated 1970, and NAME.1 counts.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from cpulaunch.probe.root import Root
from cpulaunch.process import tree

HEARTBEAT_SECONDS = 10.0
LEASE_SECONDS = 120.0  # long enough for a busy file server, and for clocks that disagree
_VOID = 0


class Claim:
    def __init__(self, path: str) -> None:
        self._path = path
        self._is_released = threading.Event()
        self.is_lost = False  # we were silent for too long, as in a suspended job, and another has taken over

    def keep_alive(self) -> None:
        """From a thread, since the supervisor's loop may wait for the record or for the scheduler."""

        def beat() -> None:
            while not self._is_released.wait(HEARTBEAT_SECONDS):
                with contextlib.suppress(OSError):
                    if self.is_ours():
                        os.utime(self._path)

        threading.Thread(target=beat, daemon=True).start()

    def is_ours(self) -> bool:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:  # opening renews what NFS has cached
            self.is_lost |= os.fstat(file.fileno()).st_mtime == _VOID
        return not self.is_lost

    def release(self) -> None:
        self._is_released.set()
        with contextlib.suppress(OSError):
            if self.is_ours():
                os.remove(self._path)


def take(name: str) -> Claim | None:
    """None while a living process holds it."""
    generation, voided = 0, None
    while True:
        path = f"{name}.{generation}"
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            pass
        else:
            with contextlib.suppress(OSError), open(descriptor, "wb") as file:  # on a full disk the lease must do
                file.write(f"{_process_table()} {os.getpid()}\n".encode())
            return Claim(path)
        try:
            with open(path, "rb") as existing:
                heartbeat, owner = os.fstat(existing.fileno()).st_mtime, existing.read(1024).decode(errors="replace")
                if heartbeat == _VOID or (path, heartbeat, owner) == voided:  # not every file system takes the date
                    generation += 1
                elif _is_dead(owner, heartbeat, os.path.dirname(path)):
                    # By descriptor, and then look again: the owner may have just made room for another.
                    os.utime(existing.fileno(), (_VOID, _VOID))
                    voided = path, heartbeat, owner
                else:
                    return None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise


@contextlib.contextmanager
def held(name: str) -> Iterator[None]:
    """Waits for its turn, which should be short."""
    pause = 0.002
    while not (claim := take(name)):
        time.sleep(random.uniform(0, pause))
        pause = min(2 * pause, 0.5)
    try:
        yield
    finally:
        claim.release()


@functools.cache
def _process_table() -> str:
    """Equal for two processes that can look each other up by pid."""
    boot, namespace = Root().text("/proc/sys/kernel/random/boot_id"), os.path.realpath("/proc/self/ns/pid")
    return f"{os.uname().nodename} {boot} {os.path.basename(namespace)} {os.getuid()}"


def _is_dead(owner: str, heartbeat: float, folder: str) -> bool:
    table, _, pid = owner.rstrip().rpartition(" ")
    if owner.endswith("\n") and table == _process_table() and pid.isdecimal() and tree.parent(int(pid)) is None:
        return True
    if time.time() - heartbeat < LEASE_SECONDS:
        return False
    clock = Path(folder, "clock")  # the file server's, which dates the heartbeats, may be behind ours
    clock.touch()
    return clock.stat().st_mtime - heartbeat >= LEASE_SECONDS
