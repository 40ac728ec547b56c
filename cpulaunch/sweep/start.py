"""Runs a sweep under the supervisor, on this node or on all of the job's, or shows what it would do."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from cpulaunch import cpulist
from cpulaunch.batch.requeue import requeueing
from cpulaunch.cluster.head import Head
from cpulaunch.cluster.layout import NodeSpec, nodes_of
from cpulaunch.cluster.messages import JobEnded
from cpulaunch.console import say
from cpulaunch.formatting import counted, printable
from cpulaunch.launch.job import Job
from cpulaunch.launch.supervisor import Supervisor, supervise
from cpulaunch.process import signals
from cpulaunch.reports.tables import plain_table, result_console
from cpulaunch.schedulers.base import ARRAY_TASK
from cpulaunch.schedulers.registry import named
from cpulaunch.stopping import DONE_FILE
from cpulaunch.sweep import results
from cpulaunch.sweep.progress import Progress
from cpulaunch.sweep.record import FAILED, OK, RESULT_FILES, Record
from cpulaunch.sweep.resume import outdated
from cpulaunch.sweep.spec import Sweep, in_slot
from cpulaunch.sweep.versions import Code
from cpulaunch.sweep.worker import Worker, describe


def placed(sweep: Sweep, job: Job) -> tuple[Sweep, list[NodeSpec]]:
    """With its place in a job array or under srun, and the nodes to start it on, if there are several."""
    batch, outer = job.situation.batch, job.situation.outer
    if outer:
        launch = {**job.environ, **outer.env}.get("TORCHELASTIC_RUN_ID", sweep.launch)
        return replace(sweep, launch=launch, nodes=outer.world_size, node=outer.rank), []
    if batch and (task := named(batch.scheduler).array_task(batch.job_id, job.environ)):
        # An array that `batch` did not write has an unknown size.
        size = re.fullmatch(r"\d+/([1-9]\d{0,5})", job.environ.get(ARRAY_TASK, ""))
        sweep = replace(sweep, launch=f"{batch.scheduler}-{task[0]}", task=(task[1], int(size[1]) if size else 1))
    nodes = [replace(node, ddp=None) for node in nodes_of(replace(job, settings=replace(job.settings, ddp=1)))]
    return replace(sweep, nodes=len(nodes) or 1), nodes


def show(sweep: Sweep, job: Job, record: Record) -> None:
    job = _own_part(job)
    slots = sweep.slots(job, len(sweep.to_do))
    jobs = [in_slot(job, slots, index) for index in range(len(slots.cpus))]
    print(f"{_count(sweep)}; {describe(slots, jobs[0])}\n")
    table = plain_table(["slot", "CPUs", "threads", "memory nodes"], left=[1, 3])
    for index, (rank,) in enumerate(slot.plan.ranks for slot in jobs):
        cpus, nodes = cpulist.render(rank.share.cpus), cpulist.render(rank.memory.nodes)
        table.add_row(str(index + 1), cpus, str(rank.share.threads), nodes)
    result_console().print(table)
    print()
    assert job.target
    for run in sweep.runs:
        command = sweep.command(run)
        words = [*map("=".join, command.env), *job.target._replace(args=tuple(command.args)).words]
        print(f"{run:>4}  {record.status(run):<8} {printable(shlex.join(words))}")


def run(sweep: Sweep, job: Job, nodes: list[NodeSpec], record: Record, lower_is_better: bool) -> int:
    """Returns an exit code, negative for a signal."""
    if not nodes:
        sweep.slots(_own_part(job), 1)  # so that a size which does not fit is refused at once
    if not job.settings.quiet and sweep.node == 0:
        say(_count(sweep))
    with contextlib.ExitStack() as stack:
        part = None if job.settings.requeue is None else requeueing(job)
        if part:
            stack.callback(part.clean_up)
        job = _own_part(part.job if part else job)
        return supervise(partial(_run, sweep, job, nodes, record, lower_is_better), [part] if part else [])


def _own_part(job: Job) -> Job:
    """Under srun or mpirun, each task runs its share of the sweep on the cores that a rank would get."""
    if not job.situation.outer:
        return job
    share = job.plan.ranks[0].share
    grant = job.situation.grant._replace(cpus=frozenset(share.cpus), cpu_quota=None if share.pinned else share.threads)
    return job.replanned(job.situation._replace(grant=grant, outer=None), cpus=None, sockets=None, numa_nodes=None)


def _count(sweep: Sweep) -> str:
    done = len(sweep.runs) - len(sweep.to_do)
    nodes = f" on {sweep.nodes} nodes" * (sweep.nodes > 1)
    return f"{counted(len(sweep.runs), 'run')}{nodes} in {sweep.folder}" + f", {done} of them done already" * bool(done)


def _run(sweep: Sweep, job: Job, nodes: list[NodeSpec], record: Record, lower: bool, supervisor: Supervisor) -> int:
    heard: list[int] = []
    pass_on = supervisor.on_signal

    def on_signal(number: int) -> None:
        heard.extend({number} & signals.STOP_OR_WARNING)
        pass_on(number)

    supervisor.on_signal = on_signal
    progress = Progress(supervisor, sweep, record, job.settings.quiet) if sweep.node == 0 else None
    try:
        ended = _work(sweep, job, nodes, supervisor) if sweep.to_do else JobEnded(0)
    finally:
        if progress:
            progress.close()
    if ended.text:
        supervisor.say(ended.text)
    if not progress:
        return ended.status
    rows = results.write(sweep, record, lower)
    counts = Counter(row["status"] for row in rows)
    is_finished = counts[OK] + counts[FAILED] == len(rows)
    if is_finished and DONE_FILE in job.extra_env:
        Path(job.extra_env[DONE_FILE]).touch()  # so that a late warning requeues nothing
    assert job.target
    earlier = outdated(sweep, record, Code(job.target, job.environ))
    supervisor.flush()
    with contextlib.suppress(OSError):  # as after `| head`; the files have it all
        results.print_table(sweep, rows, earlier)
    if text := results.unranked(sweep, record, rows):
        supervisor.say(text)
    if count := sum(record.status(run) == OK for run in earlier):
        supervisor.say(f"the code has changed since {counted(count, 'result')}; see code_version, or add --rerun")
    if counts[OK] < len(rows) or not job.settings.quiet:
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        again = "; the same command runs what has not succeeded" * (counts[OK] < len(rows) and not sweep.task)
        supervisor.say(f"{summary}; results are in {os.path.join(sweep.folder, RESULT_FILES[0])} and .json{again}")
    if heard and not is_finished:
        return -signal.SIGINT if heard[0] == signal.SIGINT else 128 + heard[0]
    return ended.status or int(bool(counts[FAILED]) or not (is_finished or sweep.task))


def _work(sweep: Sweep, job: Job, nodes: list[NodeSpec], supervisor: Supervisor) -> JobEnded:
    if nodes:
        return Head(supervisor, job, nodes, partial(Worker, sweep)).run()
    ended: list[JobEnded] = []
    supervisor.signal_job = Worker(sweep, supervisor, job, None, supervisor.say, ended.append).signal
    supervisor.run_until(lambda: ended)
    return ended[0]
