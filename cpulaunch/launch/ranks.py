"""Runs a plan's ranks under the supervisor."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

from cpulaunch._hook.rank_checks import EXIT_SOLO
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.child import Child
from cpulaunch.launch.job import Job
from cpulaunch.launch.keeper import supervise
from cpulaunch.launch.supervisor import Outcome
from cpulaunch.model import LOOPBACK, RankGroup

__all__ = ["Outcome", "RankGroup", "reserved_port", "run_on_one_node", "run_ranks"]


def run_ranks(
    job: Job,
    world: RankGroup | None,
    orders_fd: int | None = None,
    on_failure: Callable[[int, str], None] | None = None,
    attempt: int = 0,
) -> Outcome:
    """Starts this node's ranks once, as part of `world`; without one, as independent processes."""
    settings, ranks = job.settings, job.plan.ranks
    several = len(ranks) > 1 or (world is not None and world.size > 1)
    # Where torch's @record writes a traceback. The rank prints it too, so only --log-dir keeps the file.
    temporary = f"{ranks[0].env.get('TMPDIR') or job.environ.get('TMPDIR') or '/tmp'}/{os.urandom(8).hex()}-"
    error_stem = os.path.join(os.path.abspath(settings.log_dir), "") if settings.log_dir else temporary
    children = []
    for index, rank in enumerate(ranks):
        number = world.first_rank + index if world else rank.rank
        variables = world.variables(index, len(ranks), settings.role, settings.max_restarts) if world else {}
        if world:
            variables["TORCHELASTIC_ERROR_FILE"] = f"{error_stem}rank{number}.error.json"
        # Behind a pipe, Python would hold its output back.
        variables = {
            "PYTHONUNBUFFERED": job.environ.get("PYTHONUNBUFFERED", "1"),
            **variables,
            **job.extra_env,
        }
        label = f"{'instance' if job.plan.mode == 'instances' else 'rank'} {number}"
        children.append(
            Child(
                label,
                rank.argv,
                job.environment(rank, variables),
                rank,
                tag=f"[{number}] " if settings.tag and several else "",
                shown=settings.show_ranks is None or index in settings.show_ranks,
                stdin=index == 0 and (world is None or number == 0),
            )
        )
    attempt = world.restart_count if world else attempt
    outcome = supervise(children, settings, orders_fd, on_failure, attempt, job.situation.batch is not None)
    for child in children if world and not settings.log_dir else ():
        with contextlib.suppress(OSError):
            os.remove(child.env["TORCHELASTIC_ERROR_FILE"])
    return outcome


@contextlib.contextmanager
def reserved_port(wanted: int | None = None) -> Iterator[int]:
    """A port that nobody else is given while we hold it.

    It stays bound but does not listen. The kernel then picks it for no other socket, yet torch's store,
    which asks for it by number and with SO_REUSEADDR, may listen on it.
    """
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = socket.socket()
    with holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("", wanted or 0))
        except OSError as error:
            raise UserError(f"--master-port {wanted}: {error.strerror}; leave it out to get a free port") from None
        port: int = holder.getsockname()[1]
        if os.uname().sysname != "Linux":
            holder.close()  # BSD sockets do not share a port that way
        yield port


def run_on_one_node(job: Job) -> int:
    settings = job.settings
    run_id = settings.rdzv_id or os.urandom(8).hex()
    if job.plan.mode == "ddp" and "GLOO_SOCKET_IFNAME" not in {**job.environ, **dict(settings.env)}:
        # Otherwise gloo looks up the host's name, which may not resolve.
        job = job.with_env({"GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0"})
    for attempt in range(settings.max_restarts + 1):
        if job.plan.mode == "ddp":
            with reserved_port(settings.master_port) as port:
                address, size = settings.master_addr or LOOPBACK, len(job.plan.ranks)
                outcome = run_ranks(job, RankGroup(address, port, size, restart_count=attempt, run_id=run_id))
        else:
            outcome = run_ranks(job, None, attempt=attempt)
        if outcome.status in (0, EXIT_SOLO) or outcome.signalled or attempt == settings.max_restarts:
            break
        say(f"restarting all ranks ({attempt + 1} of {settings.max_restarts})")
    return outcome.status
