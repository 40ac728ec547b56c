"""The supervisor of one node's ranks for one round, in a process of its own.

It takes signals only as orders from the node's launcher, and ends the ranks when that launcher is gone.
"""

from __future__ import annotations

import contextlib
import os
import sys

from cpulaunch._hook.rank_checks import EXIT_SOLO
from cpulaunch.cluster.link import Inbox, Link, start_helper
from cpulaunch.cluster.messages import RanksEnded, RanksFailed
from cpulaunch.errors import UserError
from cpulaunch.launch.failure import AFTER_LOST_PEER
from cpulaunch.launch.job import Job
from cpulaunch.launch.ranks import run_ranks
from cpulaunch.model import RankGroup


class Crew:
    """The launcher's handle on that process."""

    def __init__(self, job: Job, world: RankGroup, inbox: Inbox) -> None:
        orders, self._orders = os.pipe()
        self._process, self.link = start_helper(sys.executable, "crew", inbox, os.environ, descriptors=(orders,))
        os.close(orders)
        self.link.send((job, world))

    def order(self, signal_or_abort: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._orders, bytes([signal_or_abort]))

    def reap(self) -> int:
        os.close(self._orders)
        status = self._process.wait()
        return 128 - status if status < 0 else status


def main(arguments: list[str]) -> None:
    launcher, orders = Link.inherited(arguments[0]), int(arguments[1])
    os.set_inheritable(orders, False)
    job, world = launcher.receive()

    def report(status: int, summary: str) -> None:
        launcher.send(RanksFailed(status, summary, summary.endswith(AFTER_LOST_PEER), status == EXIT_SOLO))

    try:
        status = run_ranks(job, world, orders, report).status
    except UserError as error:
        status = error.status
        launcher.send(RanksFailed(status, str(error), final=True))
    launcher.send(RanksEnded(status))
