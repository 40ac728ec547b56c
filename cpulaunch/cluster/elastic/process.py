"""The rendezvous process: joins the job, runs torch's agent, and tells the launcher how it ended."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import time

from cpulaunch.cluster.link import FORWARDED_SIGNALS, Inbox, Link
from cpulaunch.cluster.messages import Join, Meeting, Verdict
from cpulaunch.errors import UserError

# Time to tell the other nodes that this one's launcher has died.
LAST_WORDS_SECONDS = 2.0


def main(arguments: list[str]) -> None:
    for number in FORWARDED_SIGNALS:  # schedulers signal every process, and the store must outlast a save
        signal.signal(number, signal.SIG_IGN)
    launcher, inbox = Link.inherited(arguments[0]), Inbox()
    join = launcher.receive()
    threading.Thread(target=_live_as_long_as, args=(launcher, inbox), daemon=True).start()
    try:
        _take_part(join, launcher, inbox)
    except UserError as error:
        launcher.send(Verdict(1, str(error)))
    except ImportError as error:
        text = f"several nodes need torch.distributed in {sys.executable} ({error}); install it, or see --python"
        launcher.send(Verdict(1, text))
    except Exception as error:
        launcher.send(Verdict(1, _explain(error, join.meeting)))
    os._exit(0)  # torch's threads may be waiting on a store that has gone


def _live_as_long_as(launcher: Link, inbox: Inbox) -> None:
    launcher.pump(inbox)
    time.sleep(LAST_WORDS_SECONDS)
    os._exit(1)


def _take_part(join: Join, launcher: Link, inbox: Inbox) -> None:
    gc.disable()  # importing torch makes many objects and little garbage, and every node waits for it
    from cpulaunch.cluster.elastic import store
    from cpulaunch.cluster.elastic.agent import DelegatingAgent

    gc.freeze()
    gc.enable()
    agent = DelegatingAgent(join, store.enter(join.meeting), launcher, inbox)
    if agent.run() is None:
        launcher.send(Verdict(0, "the job ended while this node was waiting as a spare"))
        return
    launcher.send(Verdict(agent.failure.status, agent.failure.text) if agent.failure else Verdict(0))
    agent.finish()


def _explain(error: Exception, meeting: Meeting) -> str:
    """By class name, since the classes move between torch's releases."""
    kind, detail = type(error).__name__, str(error).strip().partition("\n")[0]
    if kind == "RendezvousTimeoutError":
        return (
            f"fewer than {meeting.min_nodes} nodes arrived at {meeting.host}:{meeting.port} within "
            f"{meeting.join_timeout:g} s; start the others with the same --rdzv-id, or raise --join-timeout"
        )
    if kind == "RendezvousClosedError":
        return f"the job with --rdzv-id {meeting.run_id} has already ended; choose another id"
    if kind in ("DistNetworkError", "RendezvousConnectionError"):
        return f"lost the master at {meeting.host}:{meeting.port}: its launcher has ended, or the node is down"
    return f"the rendezvous at {meeting.host}:{meeting.port} failed: {kind}: {detail}"
