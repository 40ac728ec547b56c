"""Stands in for a job that runs as its child, so that something can happen after the job ends.

Whoever holds the original process id sees the job: each signal reaches it once, and the stand-in
ends as the job ended. It does nothing else, so that there is little in it to fail.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable

from cpulaunch import console
from cpulaunch.errors import UserError
from cpulaunch.launch.old_tree import die_with_parent
from cpulaunch.watch import procfs

_SI_KERNEL = 0x80
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_RELAYED = set(signal.valid_signals()) - _FAULTS - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# Schedulers signal a job's processes one by one; this is how long their round may take.
_ROUND_SECONDS = 0.05


class _Witness:
    """Tells a signal for this process alone from one for its whole group or cgroup, which the job got too.

    The two look alike to their receiver. So a bystander with every signal blocked sits in the same
    group: what is pending there was sent to all.
    """

    def __init__(self) -> None:
        reader, self._lifeline = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, reader, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        try:
            self._pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=streams, setsigmask=_RELAYED)
        except OSError:
            self._pid = 0
        os.close(reader)

    def pending(self) -> set[int]:
        match = re.search(r"^ShdPnd:\s*(\w+)", procfs.read(f"/proc/{self._pid}/status"), re.MULTILINE)
        bits = int(match[1], 16) if match else 0
        return {number for number in _RELAYED if bits >> (number - 1) & 1}

    def dismiss(self) -> None:
        os.close(self._lifeline)
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


class StandIn:
    """Starts the job at once. From then on signals wait for `wait` to pass them on."""

    def __init__(self, run: Callable[[], int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        # With SIGCHLD ignored the kernel would discard the job's status.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED | {signal.SIGCHLD})
        stand_in = os.getpid()
        self.job = os.fork()
        if self.job == 0:
            signal_at_death_of(stand_in, signal.SIGKILL)  # it cannot be relayed, so the kernel must do it
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os._exit(run_to_status(run))
        procfs.rename("cpulaunch-relay")

    def wait(self, on_child_event: Callable[[], None]) -> int:
        """Relay signals until the job ends, and return its wait status."""
        witness = _Witness()
        while True:
            ended, status = os.waitpid(self.job, os.WNOHANG)
            if ended:
                witness.dismiss()
                return status
            first = signal.sigwaitinfo(_RELAYED | {signal.SIGCHLD})
            if first.si_signo == signal.SIGCHLD:
                on_child_event()
            else:
                witness = self._relay(first, witness)

    def _relay(self, first: signal.struct_siginfo, witness: _Witness) -> _Witness:
        if first.si_signo not in _STOPS:
            time.sleep(_ROUND_SECONDS)
        sent_to_all = witness.pending()
        received = [first]
        while more := signal.sigtimedwait(_RELAYED, 0):
            received.append(more)
        if sent_to_all:
            witness.dismiss()
            witness = _Witness()
        in_our_group = os.getpgid(self.job) == os.getpgrp()
        for info in received:
            from_keyboard = info.si_code == _SI_KERNEL and info.si_signo in {signal.SIGINT, signal.SIGQUIT}
            if not (in_our_group and (from_keyboard or info.si_signo in sent_to_all)):
                os.kill(self.job, info.si_signo)
        if received[-1].si_signo in _STOPS:
            take_default_action(received[-1].si_signo)
        return witness


def end_as(status: int) -> int:
    """Die of the job's signal, if one killed it; else return its exit status."""
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core must not replace the job's
        with contextlib.suppress(OSError):  # SIGKILL has no other action
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        take_default_action(os.WTERMSIG(status))
        return 128 + os.WTERMSIG(status)
    return os.WEXITSTATUS(status)


def take_default_action(number: int) -> None:
    """Stop or die as the blocked signal would have made this process do."""
    os.kill(os.getpid(), number)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def signal_at_death_of(parent: int, number: int) -> None:
    die_with_parent(number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def run_to_status(run: Callable[[], int]) -> int:
    """The child must not unwind into the stages above, which belong to the stand-in."""
    try:
        return run()
    except UserError as error:
        console.say(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
