"""Replaces this process with a command, bound to its rank's CPUs and memory."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from cpulaunch.console import say
from cpulaunch.errors import CANNOT_EXECUTE, UserError
from cpulaunch.launch.hooks import report_where_lost
from cpulaunch.model import MemoryPlan, Note, RankPlan

_NOT_FOUND = 127
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261, "ppc64": 261, "s390x": 270}
_MODES = {"preferred": 1, "bind": 2, "interleave": 3, "local": 4}


def execute(argv: Sequence[str], env: Mapping[str, str], rank: RankPlan | None = None, quiet: bool = False) -> NoReturn:
    """With `rank`, binds first and runs the rank's own command."""
    if rank is not None:
        argv, notes = _bind(rank)
        for note in () if quiet else notes:
            say(note.text)
        if not quiet:
            report_where_lost(rank.command, env)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    try:
        if os.name == "nt":
            _run_and_exit(argv, env)
        # Python ignores these two, and exec would hand that on to programs that expect to die of them.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(argv[0], list(argv), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["/bin/sh", *argv], env)  # as a shell treats a script without #!
    except OSError as error:
        status = _NOT_FOUND if error.errno == errno.ENOENT else CANNOT_EXECUTE
        raise UserError(f"cannot start {argv[0]!r}: {error.strerror}; check the path and its #! line", status) from None


def _run_and_exit(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Windows has no exec. The console sends Ctrl-C to the script too, and the script decides."""
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(argv, env=env))


def _set_mempolicy(memory: MemoryPlan) -> None:
    import ctypes

    number = _SET_MEMPOLICY.get(os.uname().machine)
    if number is None:
        raise OSError(0, "no set_mempolicy on this architecture")
    bits = 8 * ctypes.sizeof(ctypes.c_ulong)
    nodes = () if memory.policy == "local" else memory.nodes
    mask = (ctypes.c_ulong * (max(nodes, default=0) // bits + 1))()
    for node in nodes:
        mask[node // bits] |= 1 << node % bits
    arguments = (
        ctypes.c_long(number),
        ctypes.c_long(_MODES[memory.policy]),
        mask,
        ctypes.c_ulong(len(mask) * bits + 1),
    )
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _succeeds(argv: tuple[str, ...]) -> bool:
    silence = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_WRONLY, 0) for descriptor in (1, 2)]
    try:
        return os.waitpid(os.posix_spawn(argv[0], argv, {}, file_actions=silence), 0)[1] == 0
    except OSError:
        return False


def _bind(rank: RankPlan) -> tuple[tuple[str, ...], list[Note]]:
    """The command to exec, without numactl where that fails, and notes on what was refused."""
    notes: list[Note] = []
    if not sys.platform.startswith("linux"):
        return rank.argv, notes
    try:
        # Also before numactl, which cannot leave a mask that mpirun has narrowed.
        os.sched_setaffinity(0, rank.share.cpus)
    except OSError as error:
        notes.append(Note("no-affinity", f"cannot set the CPU mask ({error.strerror}); running without", True))
    prefix = rank.argv[: len(rank.argv) - len(rank.command)]
    if prefix and _succeeds((*prefix, "/bin/sh", "-c", ":")):
        return rank.argv, notes
    if rank.memory.policy != "default":
        try:
            _set_mempolicy(rank.memory)
        except OSError as error:
            text = f"cannot set the memory policy ({error.strerror}); pages go to the node that first touches them"
            notes.append(Note("no-mempolicy", text, True))
    return rank.command, notes
