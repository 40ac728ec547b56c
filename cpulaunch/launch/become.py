"""Replaces this process with a command."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from cpulaunch.console import say
from cpulaunch.errors import CANNOT_EXECUTE, UserError
from cpulaunch.launch.binding import bind
from cpulaunch.model import RankPlan

_NOT_FOUND = 127


def become(argv: Sequence[str], env: Mapping[str, str], rank: RankPlan | None = None, quiet: bool = False) -> NoReturn:
    """With `rank`, binds first and runs the rank's own command."""
    if rank is not None:
        argv, notes = bind(rank)
        for note in () if quiet else notes:
            say(note.text)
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
