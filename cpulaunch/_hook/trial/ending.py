"""Ends a trial without running the script's `finally` blocks, exit functions or signal handlers.

The script stands still, and the runner kills the whole job at once, so a wrapper's next line never runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time

from ..pulse import repeat

FINISHED = "finished"
LEADER = "leader"
STARTED = ".started"
RECORD = ".json"


def announce(out: str) -> None:
    with open(f"{out}/{os.getpid()}{STARTED}", "w"):
        pass


def hand_in(out: str, record: dict[str, object]) -> None:
    path = f"{out}/{os.getpid()}{RECORD}"
    with open(path + ".draft", "w") as file:
        json.dump(record, file)
    os.replace(path + ".draft", path)


def everyone_is_done(out: str, ranks: int) -> bool:
    names = os.listdir(out)
    started = {name[: -len(STARTED)] for name in names if name.endswith(STARTED)}
    done = {name[: -len(RECORD)] for name in names if name.endswith(RECORD)}
    return len(done) >= ranks and started <= done


def stand_still(out: str) -> None:
    with open(f"{out}/{FINISHED}", "w"):
        pass
    while True:
        time.sleep(60)


def end_with_runner(runner: int, out: str) -> None:
    """A trial whose runner was killed must not train on for weeks."""

    def look() -> float:
        try:
            os.kill(runner, 0)
        except ProcessLookupError:
            with contextlib.suppress(OSError, ValueError), open(f"{out}/{LEADER}") as file:
                os.killpg(int(file.read()), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    repeat(look)
