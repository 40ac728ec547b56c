"""The launcher's side of a supervised job. It keeps the pid that the user knows, and relays its signals.

The supervisor is its child, so that each can clean up after the other is killed.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
from collections.abc import Callable

from cpulaunch.console import say
from cpulaunch.process import signals, tree
from cpulaunch.process.child import exit_with


def relay_to_child(run: Callable[[socket.socket], int]) -> int:
    """Returns what `run(channel)` returns in a child: an exit code, negative for a signal.

    Each byte on the channel is a signal to this process. The channel ends if this process is killed.
    """
    # Or a pipe would take the place of a closed stream. These close again at an exec.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would discard exit statuses
    tree.rename(tree.LAUNCHER_NAME)
    tree.adopt_orphans()
    others = set(tree.descendants(os.getpid()))  # such as a `tee` that the job script started before its exec
    ours, theirs = socket.socketpair()
    heard = signals.not_ignored(signals.RELAYED)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    signals.survive(heard)

    def in_child() -> None:
        ours.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        code = run(theirs)
        with contextlib.suppress(OSError):
            theirs.send(b"%d" % code)

    pid = os.fork()
    if pid == 0:
        exit_with(in_child, "the supervisor")
    theirs.close()
    ours.setblocking(False)
    signal.set_wakeup_fd(ours.fileno(), warn_on_full_buffer=False)
    if signal.SIGTSTP in heard:
        signal.signal(signal.SIGTSTP, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, heard)
    own_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.set_wakeup_fd(-1)
    with ours, contextlib.suppress(OSError, ValueError):
        return int(ours.recv(16))
    tree.kill_descendants(sparing=others)
    if own_code < 0:
        say(f"the supervisor was killed by signal {-own_code}, and the job with it")
    return signals.shell_status(own_code) or 1


def end_as(code: int) -> int:
    """Dies of the job's signal, if one killed it. Otherwise returns the status to exit with."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core must not replace the job's
        with contextlib.suppress(OSError):  # SIGKILL has no other action
            signal.signal(-code, signal.SIG_DFL)
        signals.take_default_action(-code)
    return signals.shell_status(code)
