"""The rendezvous process: joins the job, runs torch's agent, and tells the launcher how it ended.

It runs under the user's Python, and alone in cpulaunch imports torch.
"""

from __future__ import annotations

import gc
import os
import queue
import socket
import sys
import threading
import time

from cpulaunch.cluster.link import Link
from cpulaunch.cluster.messages import JobEnded, Join, Rendezvous
from cpulaunch.errors import UserError
from cpulaunch.process import tree

# Time to tell the other nodes that this one's launcher has died.
REPORT_SECONDS = 2.0


def main(arguments: list[str]) -> None:
    tree.rename("cpulaunch-rdzv")
    launcher = Link(socket.socket(fileno=0))
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    join = launcher.receive()
    launcher.listen(inbox.put)
    threading.Thread(target=_live_as_long_as, args=(launcher,), daemon=True).start()
    try:
        _take_part(join, launcher, inbox)
    except UserError as error:
        launcher.send(JobEnded(1, str(error)))
    except ImportError as error:
        text = f"several nodes need torch.distributed in {sys.executable} ({error}); install it, or see --python"
        launcher.send(JobEnded(1, text))
    except Exception as error:
        launcher.send(JobEnded(1, _explain(error, join.rendezvous)))
    os._exit(0)  # torch's threads may be waiting on a store that has gone


def _live_as_long_as(launcher: Link) -> None:
    launcher.wait_for_hang_up()
    time.sleep(REPORT_SECONDS)
    os._exit(1)


def _take_part(join: Join, launcher: Link, inbox: queue.SimpleQueue[object]) -> None:
    gc.disable()  # importing torch makes many objects and little garbage, and every node waits for it
    from cpulaunch.cluster import store
    from cpulaunch.cluster.elastic import DelegatingAgent

    gc.freeze()
    gc.enable()
    agent = DelegatingAgent(join, store.connect(join.rendezvous), launcher, inbox)
    if agent.run() is None:
        launcher.send(JobEnded(0, "the job ended while this node was waiting as a spare"))
        return
    failure = agent.failure
    launcher.send(JobEnded(failure.status, "" if failure.expected else failure.text) if failure else JobEnded(0))
    agent.finish()


def _explain(error: Exception, rendezvous: Rendezvous) -> str:
    """By class name, since the classes move between torch's releases."""
    kind, detail = type(error).__name__, str(error).strip().partition("\n")[0]
    if kind == "RendezvousTimeoutError":
        return (
            f"fewer than {rendezvous.min_nodes} nodes arrived at {rendezvous.host}:{rendezvous.port} within "
            f"{rendezvous.join_timeout:g} s; start the others with the same --rdzv-id, or raise --join-timeout"
        )
    if kind == "RendezvousClosedError":
        return f"the job with --rdzv-id {rendezvous.run_id} has already ended; choose another id"
    if kind in ("DistNetworkError", "RendezvousConnectionError"):
        return f"lost the master at {rendezvous.host}:{rendezvous.port}: its launcher has ended, or the node is down"
    return f"the rendezvous at {rendezvous.host}:{rendezvous.port} failed: {kind}: {detail}"
