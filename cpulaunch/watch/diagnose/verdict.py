"""Runs the diagnoses over a stretch of a job, and keeps causes rather than their consequences."""

from __future__ import annotations

from typing import NamedTuple

from cpulaunch.formatting import percent, time_span
from cpulaunch.watch.diagnose import cpus, loader, memory
from cpulaunch.watch.diagnose.case import Finding, RankCase
from cpulaunch.watch.diagnose.ranks import straggler
from cpulaunch.watch.frames import Frame, ratio, total
from cpulaunch.watch.history import History

MIN_SECONDS = 1.0
MIN_STEPS = 3

# Each of these explains what the later ones would see, so only the first that holds is named.
_RIVALS = (
    cpus.inherited_mask,
    cpus.throttled,
    cpus.oversubscribed,
    loader.stalls,
    loader.slow_storage,
    loader.starved,
    cpus.idle_cores,
)
_INDEPENDENT = (loader.restarts, memory.remote_memory, memory.page_faults)


class Verdict(NamedTuple):
    judged: bool  # whether enough steady work was seen
    steady: Frame
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]


def judge(history: History, frames: list[Frame]) -> Verdict:
    frames = history.steady(frames)
    whole = total(frames)
    views = [view for view in history.working_views.values() if view.rank in whole.ranks]
    too_few_steps = history.steps and whole.job.steps < MIN_STEPS * len(views)
    if whole.seconds < MIN_SECONDS or not views or too_few_steps:
        return Verdict(False, whole, (), ())
    masks = [history.scene.cpus_of(view) for view in views]
    cases = [RankCase.over(frames, history.scene, view, sharers=masks.count(mask)) for view, mask in zip(views, masks)]
    held_up = straggler(cases)
    by_code = {held_up.code: held_up} if held_up else {}
    for case in cases:
        # A rank that waits for a straggler looks idle, and so do its workers.
        waits = held_up is not None and case.view.rank not in held_up.ranks
        for finding in () if waits else _findings(case):
            first = by_code.get(finding.code, finding)
            by_code[finding.code] = first._replace(ranks=(*first.ranks, case.view.rank))
    return Verdict(True, whole, tuple(by_code.values()), _notes(history, whole, cases))


def _findings(case: RankCase) -> list[Finding]:
    cause = next(filter(None, (rule(case) for rule in _RIVALS)), None)
    found = [cause, *(rule(case) for rule in _INDEPENDENT)]
    if not (cause and "--workers" in cause.flags):
        found.append(loader.idle_workers(case))
    return [finding for finding in found if finding]


def _notes(history: History, whole: Frame, cases: list[RankCase]) -> tuple[str, ...]:
    """What is worth knowing and is no fault of the job's."""
    notes = []
    job = whole.job
    job_cpus = history.scene.job_cpus(case.view for case in cases)
    own = job.run + sum(case.worker_cpu_seconds - case.use.worker_run for case in cases)
    foreign = ratio(sum(whole.cpu_busy.get(cpu, 0) for cpu in job_cpus) - own, whole.seconds * len(job_cpus))
    if foreign > 0.15 and job.queued > 0.1 * job.run:
        notes.append(f"Other programs took {percent(foreign)} of this job's CPUs.")
    if strays := sum(history.scene.strays(case.view) for case in cases):
        notes.append(f"{strays} of the threads and workers ran outside their rank's planned CPUs.")
    if history.steps and whole.start > max(60, whole.seconds):
        notes.append(f"Training began after {time_span(whole.start)}; the timeline of --report shows that phase.")
    sockets = {core.socket for core in history.scene.machine.cores_within(job_cpus)}
    if len(cases) == 1 and len(sockets) > 1 and cases[0].threads > cases[0].cores / len(sockets):
        notes.append(
            f"One process spans {len(sockets)} sockets, so each thread finds much of the memory remote. "
            f"--ddp socket or --sockets {min(sockets)} is often faster."
        )
    return tuple(notes)
