"""Starts one supervised process."""

from __future__ import annotations

import contextlib
import os
import signal
import termios
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpulaunch.console import say
from cpulaunch.errors import CANNOT_EXECUTE, UserError
from cpulaunch.launch.become import become
from cpulaunch.launch.old_tree import die_with_parent
from cpulaunch.model import RankPlan


class Child(NamedTuple):
    label: str  # like "rank 3"
    argv: Sequence[str]
    env: Mapping[str, str]
    rank: RankPlan | None = None  # what to bind to
    tag: str = ""  # in front of each line
    shown: bool = True
    stdin: bool = False  # it gets ours


def _channel(terminal: int | None, tag: str) -> tuple[int, int]:
    """A pipe; or a pseudo-terminal where we write to a terminal, so that bars and colours stay on."""
    if terminal is not None:
        import fcntl
        import struct

        with contextlib.suppress(OSError, termios.error):
            columns, rows = os.get_terminal_size(terminal)
            ours, theirs = os.openpty()
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            size = struct.pack("4H", rows or 24, max((columns or 80) - len(tag), 20), 0, 0)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
            return ours, theirs
    return os.pipe()


def spawn(child: Child, handled: Sequence[int], quiet: bool) -> tuple[int, list[int]]:
    """The pid, and where its stdout and stderr can be read. The caller has blocked the `handled` signals."""
    channels = [_channel(own if child.shown and os.isatty(own) else None, child.tag) for own in (1, 2)]
    parent = os.getpid()
    pid = os.fork()
    if pid:
        for ours, theirs in channels:
            os.close(theirs)
            os.set_blocking(ours, False)
        return pid, [ours for ours, _ in channels]
    status = CANNOT_EXECUTE
    try:
        # In a session of its own, it gets the terminal's signals only through us, and so only once.
        os.setsid()
        die_with_parent(signal.SIGKILL)
        if os.getppid() == parent:
            if not child.stdin:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for own, (_, theirs) in zip((1, 2), channels):
                os.dup2(theirs, own)
            signal.set_wakeup_fd(-1)
            for number in handled:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)
            become(child.argv, child.env, child.rank, quiet)
    except UserError as error:
        say(str(error))
        status = error.status
    except Exception as error:
        say(f"cannot start {child.label}: {error}")
    finally:
        os._exit(status)
