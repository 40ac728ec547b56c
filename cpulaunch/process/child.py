"""The one way to run a child and pass signals on to it.

The launcher keeps the pid that the user knows, and relays its signals to the supervisor. That is its child, so
that each can clean up after the other is killed. The supervisor spawns the ranks and the helpers.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal
import socket
import struct
import termios
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from cpulaunch.console import say
from cpulaunch.errors import UserError, explained
from cpulaunch.process import signals, tree
from cpulaunch.process.output import Relay, Stream


class Command(NamedTuple):
    label: str  # like "rank 3"
    run: Callable[[], int | None]  # in the new process; most are an exec
    # For stdin, stdout and stderr: a descriptor of ours, a stream to relay, or None for /dev/null.
    streams: Sequence[int | Stream | None] = (0, 1, 2)
    # The process group to join. With None it gets its own, and so the terminal's signals only through us.
    group: int | None = None
    blocks_signals: bool = False  # for a helper, which must outlast a signal to every process of the job


def spawn(command: Command, relay: Relay) -> int:
    """Returns the pid. The child dies with this process. It stays in our session, by which PBS knows a job."""
    channels = {own: _channel(stream) for own, stream in enumerate(command.streams) if isinstance(stream, Stream)}
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.RELAYED)

    def in_child() -> int | None:
        tree.signal_at_death_of(parent, signal.SIGKILL)
        _enter_group(command.group)
        for own, stream in enumerate(command.streams):
            if stream != own:
                given = stream if isinstance(stream, int) else os.open(os.devnull, os.O_RDWR)
                os.dup2(channels[own][1] if own in channels else given, own)
        signal.set_wakeup_fd(-1)
        for number in (*signals.RELAYED, signal.SIGCHLD):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        if not command.blocks_signals:
            signal.pthread_sigmask(signal.SIG_SETMASK, set(mask) - {signal.SIGTTOU})
        return command.run()

    try:
        pid = os.fork()
        if pid == 0:
            exit_with(in_child, command.label)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for own, stream in enumerate(command.streams):
            if isinstance(stream, Stream):
                os.close(channels[own][1])
                relay.add(channels[own][0], stream)
    return pid


def exit_with(run: Callable[[], int | None], label: str) -> NoReturn:
    """A forked process must not return into its parent's code."""
    status = 1
    try:
        status = run() or 0
    except (UserError, OSError) as error:
        problem = explained(error)
        say(str(problem))
        status = problem.status
    except BaseException as error:
        say(f"{label} failed: {error!r}")
    finally:
        os._exit(status)


def _enter_group(group: int | None) -> None:
    if group is None:
        os.setpgid(0, 0)
        # A background group is stopped when it reads its controlling terminal. Any other it may read.
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            fcntl.ioctl(terminal, termios.TIOCNOTTY)
    elif group != os.getpgrp():
        os.setpgid(0, group)


def _channel(stream: Stream) -> tuple[int, int]:
    """A pipe; or a pseudo-terminal where we write to a terminal, so that bars and colours stay on."""
    if stream.is_terminal and stream.sink:
        with contextlib.suppress(OSError, termios.error):
            columns, rows = os.get_terminal_size(stream.sink.descriptor)
            ours, theirs = os.openpty()
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            size = struct.pack("4H", rows or 24, max((columns or 80) - len(stream.tag), 20), 0, 0)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
            return ours, theirs
    return os.pipe()


def allow_children(count: int) -> None:
    """Raises the limit of open files to what their streams, logs and connections need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 4 * count + 256):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))


def relay_to_child(run: Callable[[socket.socket], int]) -> int:
    """Returns what `run(channel)` returns in a child: an exit code, negative for a signal.

    Each byte on the channel is a signal to this process. The channel ends if this process is killed.
    """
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
