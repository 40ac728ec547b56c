"""The process that a fan-out starts on each node: it calls the head, and runs the node as told."""

from __future__ import annotations

import contextlib
import os
import socket
import sys

from cpulaunch.cluster import cards, messages, network, transports
from cpulaunch.cluster.assignment import Assignment
from cpulaunch.cluster.link import Clock, Inbox, Link
from cpulaunch.cluster.messages import Verdict
from cpulaunch.cluster.node import Node
from cpulaunch.console import say
from cpulaunch.errors import UserError

CONNECT_SECONDS = 5.0
HANG_UP_SECONDS = 2.0


def main(arguments: list[str]) -> int:
    identity, secret_source, timeout, port, *addresses = arguments
    inbox = Inbox()
    inbox.catch_signals(even_ignored=True)  # the ranks must not inherit the shield of the starting command
    if not identity.isdecimal():
        identity = f"{identity}={os.environ.get(identity)}"
    try:
        head = _call_head(addresses, int(port), _secret(secret_source, float(timeout)))
    except UserError as error:
        say(f"on {socket.gethostname()}, {error}")
        return 1
    with network.reserve_port() as master_port:
        head.send(messages.Hello(identity, master_port.getsockname()[1]))
        head.feed(inbox)
        head.keep_alive()
        order = _wait_for_order(head, inbox, float(timeout))
        verdict = _run(order, head, inbox) if isinstance(order, Assignment) else order
    head.send(verdict)
    head.finish(HANG_UP_SECONDS)
    return 0  # the head has the status, and a launcher that saw a failure might kill the other agents


def _secret(source: str, patience: float) -> str:
    if source == transports.STDIN:
        secret: str | None = sys.stdin.readline()
    elif source == transports.VARIABLE:
        secret = os.environ.pop(transports.SECRET_VARIABLE, None)
    else:
        secret = cards.read(source, patience)
    if not secret:
        raise UserError(f"the job's secret did not arrive ({source}); nodes must share a home, or use --hostfile")
    return secret.strip()


def _call_head(addresses: list[str], port: int, secret: str) -> Link:
    over_ssh = os.environ.get("SSH_CONNECTION", "").split()[:1]
    # The way that ssh came is known to work, unless it came through a jump host or from an earlier login.
    ordered = [*(address for address in over_ssh if address in addresses[:-1]), *addresses]
    for address in dict.fromkeys(ordered):
        with contextlib.suppress(OSError):
            link = Link(socket.create_connection((address, port), CONNECT_SECONDS))
            if link.authenticate(secret, listening=False):
                return link
            link.close()
    raise UserError(f"cannot reach the first launcher on port {port} of {', '.join(addresses)}; check the firewall")


def _wait_for_order(head: Link, inbox: Inbox, timeout: float) -> Assignment | Verdict:
    clock, heard = Clock(), 0.0
    while clock.now() - heard < timeout:
        sender, message = inbox.get()
        if isinstance(message, (Assignment, Verdict)):
            return message
        if isinstance(message, messages.Closed):
            break
        if sender is head:
            heard = clock.now()
        elif message:
            head.send(message)
    return Verdict(1)


def _run(assignment: Assignment, head: Link, inbox: Inbox) -> Verdict:
    try:
        return Node(assignment.take_up(os.environ), assignment.meeting, inbox, head).run()
    except UserError as error:
        return Verdict(error.status, f"on {assignment.meeting.name}, {error}")
