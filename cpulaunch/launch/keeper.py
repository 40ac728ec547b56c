"""Runs the supervisor in a child of the launcher, so that each can clean up after the other.

The launcher keeps its pid, and turns the signals that it gets into orders. If it is killed, the orders
end and the supervisor kills the job. If the supervisor is killed, the kernel kills the ranks, and the
launcher what they leave.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import selectors
import signal
from collections.abc import Callable, Sequence
from typing import NoReturn

from cpulaunch.errors import UserError
from cpulaunch.launch import old_tree as tree
from cpulaunch.launch.child import Child
from cpulaunch.launch.supervisor import ABORT, FORWARDED, Outcome, Supervisor
from cpulaunch.settings import Settings

_FILES_PER_CHILD = 4


def supervise(
    children: Sequence[Child],
    settings: Settings,
    orders_fd: int | None = None,
    on_failure: Callable[[int, str], None] | None = None,
    attempt: int = 0,
    in_batch_job: bool = False,
) -> Outcome:
    """Runs the children until all have ended, and leaves no process behind.

    With `orders_fd`, real signals are ignored. Each byte read from it is a signal to forward instead, and
    0 or its end stops the job. `on_failure(status, summary)` is called as soon as the first failure is known.
    """
    allow_files(len(children) * _FILES_PER_CHILD + 64)
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a pipe would become a closed stream
        os.set_inheritable(spare, True)
    os.close(spare)
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # which would discard exit statuses
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    tree.adopt_orphans()
    others = set(tree.descendants(os.getpid()))
    (orders, send_order), (reports, send_report) = os.pipe(), os.pipe()
    # nohup and `&` ignore signals on purpose, and the ranks inherit that.
    heard = [n for n in (*FORWARDED, signal.SIGTSTP) if signal.getsignal(n) != signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    pid = os.fork()
    if pid == 0:
        os.close(send_order)
        _supervise(children, settings, orders, send_report, attempt, in_batch_job)
    os.close(orders)
    os.close(send_report)

    def order(number: int, _frame: object = None) -> None:
        with contextlib.suppress(OSError):
            os.write(send_order, bytes([number]))
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)
            order(signal.SIGCONT)

    previous = {number: signal.signal(number, order if orders_fd is None else lambda *_: None) for number in heard}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, heard)
    try:
        outcome = _listen(reports, orders_fd, order, on_failure)
    finally:
        os.close(send_order)
        os.close(reports)
        status = tree.shell_status(os.waitpid(pid, 0)[1])
        if status:
            tree.kill_descendants(sparing=others)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in previous.items():
            signal.signal(number, handler)
    return outcome or Outcome(status or 1, f"the supervisor itself ended with status {status}", True)


def _listen(
    reports: int,
    orders_fd: int | None,
    order: Callable[[int], None],
    on_failure: Callable[[int, str], None] | None,
) -> Outcome | None:
    """Passes orders on until the supervisor's last report."""
    pending = b""
    with selectors.DefaultSelector() as selector:
        for descriptor in {reports, reports if orders_fd is None else orders_fd}:
            selector.register(descriptor, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                data = os.read(key.fd, 1 << 16)
                if key.fd != reports:
                    for number in data or [ABORT]:
                        order(number)
                    if not data:
                        selector.unregister(key.fd)
                    continue
                if not data:
                    return None
                *lines, pending = (pending + data).split(b"\n")
                for kind, *values in map(json.loads, lines):
                    if kind == "outcome":
                        return Outcome(*values)
                    if kind == "error":
                        raise UserError(*values)
                    if on_failure:
                        on_failure(*values)


def _supervise(
    children: Sequence[Child],
    settings: Settings,
    orders: int,
    reports: int,
    attempt: int,
    in_batch_job: bool,
) -> NoReturn:
    def report(*values: object) -> None:
        with contextlib.suppress(OSError):
            os.write(reports, json.dumps(values).encode() + b"\n")

    status = 1
    try:
        os.setsid()  # a KILL for the launcher's whole group must leave someone to clean up
        tree.adopt_orphans()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
        supervisor = Supervisor(settings, orders, lambda *failure: report("failure", *failure), in_batch_job)
        report("outcome", *supervisor.run(children, attempt))
        status = 0
    except UserError as error:
        report("error", str(error), error.status)
    except OSError as error:
        report(
            "error",
            f"cannot run {len(children)} processes: {error.strerror}; use fewer, or raise `ulimit`",
            1,
        )
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(status)


def allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
