"""Messages between a job's processes. Each link feeds one inbox, so that one loop sees every event."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from cpulaunch.cluster.messages import Alive, Closed, Signal

ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry.py")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
FORWARDED_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
TICK_SECONDS = 0.5
HANDSHAKE_SECONDS = 20.0


class Inbox:
    """Events as (sender, message). A signal to this process has no sender."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[object, object]] = queue.SimpleQueue()

    def put(self, sender: object, message: object) -> None:
        self._events.put((sender, message))

    def get(self, timeout: float = TICK_SECONDS) -> tuple[object, object]:
        """The next event, or (None, None) when there was none in time."""
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None, None

    def catch_signals(self, *, even_ignored: bool = False) -> None:
        for number in FORWARDED_SIGNALS:
            if even_ignored or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                signal.signal(number, lambda caught, _: self.put(None, Signal(caught)))


class Link:
    """One end of a connection. Sending to a peer that has gone is no error: the inbox gets `Closed`."""

    def __init__(self, channel: socket.socket) -> None:
        channel.settimeout(None)
        channel.set_inheritable(False)
        self._channel = channel
        self._connection = Connection(os.dup(channel.fileno()))
        self._sending = threading.Lock()
        self._closed = threading.Event()

    @classmethod
    def inherited(cls, descriptor: str) -> Link:
        return cls(socket.socket(fileno=int(descriptor)))

    @property
    def own_address(self) -> str:
        return str(self._channel.getsockname()[0]).removeprefix("::ffff:")

    @property
    def peer_address(self) -> str:
        return str(self._channel.getpeername()[0]).removeprefix("::ffff:")

    def authenticate(self, secret: str, *, listening: bool) -> bool:
        """Both ends prove that they know the job's secret, before either unpickles anything."""
        steps = [deliver_challenge, answer_challenge]
        deadline = threading.Timer(HANDSHAKE_SECONDS, self.hang_up)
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

    def feed(self, inbox: Inbox) -> None:
        threading.Thread(target=self.pump, args=(inbox,), daemon=True).start()

    def pump(self, inbox: Inbox) -> None:
        message = None
        while not isinstance(message, Closed):
            message = self.receive()
            inbox.put(self, message)
        self._closed.set()

    def keep_alive(self) -> None:
        def beat() -> None:
            while True:
                self.send(Alive())
                time.sleep(TICK_SECONDS)

        threading.Thread(target=beat, daemon=True).start()

    def finish(self, patience: float) -> None:
        """Waits for the peer to hang up first: closing on unread data would reset what was just sent."""
        self._closed.wait(patience)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the descriptors. Only for a link that nothing reads any more."""
        self._connection.close()
        self._channel.close()


def start_helper(
    python: str,
    module: str,
    inbox: Inbox,
    environ: Mapping[str, str],
    *,
    descriptors: tuple[int, ...] = (),
    **popen: Any,
) -> tuple[subprocess.Popen[bytes], Link]:
    """Runs `main([link, *descriptors])` of a cluster module in a new process, out of the terminal's reach."""
    ours, theirs = socket.socketpair()
    with theirs:
        passed = (theirs.fileno(), *descriptors)
        command = [python, ENTRY, module, *map(str, passed)]
        process = subprocess.Popen(command, env=environ, pass_fds=passed, start_new_session=True, **popen)
    link = Link(ours)
    link.feed(inbox)
    return process, link


class Clock:
    """Seconds for which this process was running, so that a suspended job does not wake to find all lost."""

    LONGEST_STEP = 3.0

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def now(self) -> float:
        current = time.monotonic()
        self._seconds += min(current - self._last_read, self.LONGEST_STEP)
        self._last_read = current
        return self._seconds
