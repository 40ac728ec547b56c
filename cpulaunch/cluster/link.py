"""Connections between a job's processes, which carry the objects of `messages`."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from cpulaunch.cluster.messages import Closed, Heartbeat
from cpulaunch.model import LOOPBACK

ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry.py")
SECRET_VARIABLE = "CPULAUNCH_AGENT_SECRET"
TICK_SECONDS = 0.5
_HANDSHAKE_SECONDS = 20.0


class Link:
    """One end of a connection. Sending to a peer that has gone is no error: the listener gets `Closed`."""

    def __init__(self, channel: socket.socket) -> None:
        channel.settimeout(None)
        channel.set_inheritable(False)
        self._channel = channel
        self._connection = Connection(os.dup(channel.fileno()))
        self._sending = threading.Lock()
        self._closed = threading.Event()

    def addresses(self) -> tuple[str, str]:
        """Ours and the peer's."""
        if self._channel.family == socket.AF_UNIX:
            return LOOPBACK, LOOPBACK
        own, peer = self._channel.getsockname()[0], self._channel.getpeername()[0]
        return own.removeprefix("::ffff:"), peer.removeprefix("::ffff:")

    def authenticate(self, secret: str, *, listening: bool) -> bool:
        """Both ends prove that they know the job's secret, before either unpickles anything."""
        steps = [deliver_challenge, answer_challenge]
        deadline = threading.Timer(_HANDSHAKE_SECONDS, self.hang_up)
        deadline.daemon = True
        deadline.start()
        try:
            for step in steps if listening else reversed(steps):
                step(self._connection, secret.encode())
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return False
        finally:
            deadline.cancel()
        return True

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return Closed()

    def listen(self, take: Callable[[object], None]) -> None:
        """A thread passes each message to `take`, and `Closed` last."""

        def pump() -> None:
            message = None
            while not isinstance(message, Closed):
                take(message := self.receive())
            self._closed.set()

        threading.Thread(target=pump, daemon=True).start()

    def wait_for_hang_up(self, patience: float | None = None) -> None:
        """Closing first, on unread data, would reset what was just sent."""
        self._closed.wait(patience)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the descriptors. Only for a link that nothing reads any more."""
        self._connection.close()
        self._channel.close()


def send_heartbeats(links: Iterable[Link]) -> None:
    """From a thread, so that they go on while the supervisor waits for a slow scheduler or disk."""

    def beat() -> None:
        while True:
            for link in list(links):
                link.send(Heartbeat())
            time.sleep(TICK_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


class Clock:
    """Seconds for which this process was running, so that a suspended job does not wake to find all lost."""

    _LONGEST_STEP = 3.0

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def now(self) -> float:
        current = time.monotonic()
        self._seconds += min(current - self._last_read, self._LONGEST_STEP)
        self._last_read = current
        return self._seconds
