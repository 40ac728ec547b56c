"""The processes of one trial: what they use, and their end."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from cpulaunch.launch.hooks import BOOT_DIR

# These only remove shared memory once the others are gone, and then leave by themselves.
CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
HELPER_SECONDS = 0.5
STAND_IN = "cpulaunch._hook.trial.commands"


def _words(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_launcher(words: list[str]) -> bool:
    return words[1:3] == ["-m", "cpulaunch"] or "cpulaunch" in map(os.path.basename, words[:2])


def _is_script(words: list[str]) -> bool:
    is_python = bool(words) and os.path.basename(words[0]).startswith("python")
    return is_python and not _is_launcher(words) and not any(STAND_IN in word for word in words)


def _ignores_environment(words: list[str]) -> bool:
    for word in words[1:]:
        if not word.startswith("-") or word[1:2] in ("c", "m"):
            return False
        if word[1:].isalpha() and word[1] not in "WX" and set(word) & set("IES"):
            return True
    return False


class Family:
    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._members: dict[psutil.Process, float] = {}  # Since when; parents come before their children.
        with contextlib.suppress(psutil.Error):
            self._members[psutil.Process(leader)] = time.monotonic()

    def refresh(self) -> None:
        """Members are remembered, so that they are still known once their parent has gone."""
        self._members = {member: since for member, since in self._members.items() if _is_alive(member)}
        found: set[psutil.Process] = set()
        for member in list(self._members):
            if member not in found:
                with contextlib.suppress(psutil.Error):
                    for child in member.children(recursive=True):
                        found.add(child)
                        self._members.setdefault(child, time.monotonic())

    def resident_bytes(self) -> int:
        total = 0
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                total += 0 if _is_launcher(_words(member)) else member.memory_info().rss
        return total

    def private_bytes(self, without: set[int]) -> int:
        """Of the other members. Forked workers share most of their pages with their rank."""
        total = 0
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                total += 0 if member.pid in without else member.memory_full_info().uss
        return total

    def unhooked_script(self) -> str | None:
        """A Python that a wrapper started without our hook, and that therefore writes for real."""
        for member, since in self._members.items():
            words = _words(member)
            if time.monotonic() - since < HELPER_SECONDS or not _is_script(words):
                continue
            with contextlib.suppress(psutil.Error):
                above = [_words(parent) for parent in member.parents() if parent in self._members]
                if any(map(_is_script, above)) or (above and _is_launcher(above[0])):
                    continue
                variables = member.environ()  # Empty for a process that is just ending.
                lost = bool(variables) and BOOT_DIR not in variables.get("PYTHONPATH", "")
                if lost or _ignores_environment(words):
                    return " ".join(words)
        return None

    def end(self) -> None:
        """Stop all first, so that none reacts to another's death: a wrapper would run its next line."""
        self._adopt_orphans()
        stopped: list[psutil.Process] = []
        cleaners: list[psutil.Process] = []
        for _ in range(20):
            self.refresh()
            running = [member for member in self._members if member not in stopped + cleaners]
            if not running:
                break
            for member in running:
                if any(name in word for word in _words(member)[:6] for name in CLEANERS):
                    cleaners.append(member)
                else:
                    stopped.append(member)
                    with contextlib.suppress(psutil.Error):
                        member.send_signal(signal.SIGSTOP)
        # Children first: the kernel wakes a stopped process group when its parent dies.
        self._kill(stopped[::-1])
        self._wait(cleaners, 10.0)
        self._kill(cleaners)
        for member in stopped:  # Intel's and LLVM's OpenMP remove this file only at a regular exit.
            with contextlib.suppress(OSError):
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{member.pid}_{os.getuid()}")

    def _adopt_orphans(self) -> None:
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid and os.getsid(pid) == self._leader:
                    self._members.setdefault(psutil.Process(pid), time.monotonic())

    def _kill(self, members: list[psutil.Process]) -> None:
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self._wait(members, 30.0)  # Until their memory is free, the next trial would be measured against them.

    @staticmethod
    def _wait(members: list[psutil.Process], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.01)
