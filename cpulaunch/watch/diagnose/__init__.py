"""From what was seen of a job to a verdict: causes rather than consequences, each with evidence and a flag."""

from __future__ import annotations

from typing import NamedTuple

from cpulaunch.formatting import percent, time_span
from cpulaunch.watch.diagnose import hardware, loader
from cpulaunch.watch.diagnose.evidence import Finding, RankEvidence, flag_values
from cpulaunch.watch.diagnose.ranks import straggler
from cpulaunch.watch.frames import Frame, ratio, total
from cpulaunch.watch.job import History

MIN_SECONDS = 1.0
MIN_STEPS = 3

# Each of these explains what the later ones would see, so only the first that holds is named.
_EXCLUSIVE = (
    hardware.inherited_mask,
    hardware.throttled,
    hardware.oversubscribed,
    loader.stalls,
    loader.slow_storage,
    loader.starved,
    hardware.tiny_model,
    hardware.idle_cores,
)
_INDEPENDENT = (hardware.slow_precision, loader.restarts, hardware.remote_memory, hardware.page_faults)


class Verdict(NamedTuple):
    judged: bool  # whether enough steady work was seen
    steady: Frame
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]


def judge(history: History, frames: list[Frame]) -> Verdict:
    frames = history.steady(frames)
    whole = total(frames)
    views = [view for view in history.working_views.values() if view.rank in whole.ranks]
    too_few_steps = history.steps and whole.all_ranks.steps < MIN_STEPS * len(views)
    if whole.seconds < MIN_SECONDS or not views or too_few_steps:
        return Verdict(False, whole, (), _fast_note(history))
    masks = [history.job.cpus_of(view) for view in views]
    ranks = [
        RankEvidence.over(frames, history.job, view, sharers=masks.count(mask)) for view, mask in zip(views, masks)
    ]
    held_up = straggler(ranks)
    by_code = {held_up.code: held_up} if held_up else {}
    for seen in ranks:
        # A rank that waits for a straggler looks idle, and so do its workers.
        waits = held_up is not None and seen.view.rank not in held_up.ranks
        for finding in () if waits else _findings(seen):
            first = by_code.get(finding.code, finding)
            by_code[finding.code] = first._replace(ranks=(*first.ranks, seen.view.rank))
    by_rank = {seen.view.rank: seen for seen in ranks}
    findings = tuple(
        finding._replace(flags="") if by_rank[finding.ranks[0]].already_has(finding.flags) else finding
        for finding in _in_agreement(list(by_code.values()))
    )
    return Verdict(True, whole, findings, _notes(history, whole, ranks) + _fast_note(history))


def _in_agreement(findings: list[Finding]) -> list[Finding]:
    """No flag is advised with two values. The first finding's holds, but the loader's own rules count workers best."""
    advised: dict[str, str] = {}
    for finding in sorted(findings, key=lambda finding: finding.code == "straggler" and "--workers" in finding.flags):
        advised = {**finding.changes, **advised}
    # Counts of threads and cores are worked out for the present ranks, and loader cores leave fewer for threads.
    overruled = {"--ddp"} if advised.keys() & {"--threads", "--loader-cores"} else set()
    overruled |= {"--threads"} if advised.get("--loader-cores", "0") != "0" else set()
    agreeing = []
    for finding in findings:
        if finding.code == "straggler" or finding.changes.items() <= advised.items():
            flags = (f"{flag} {advised[flag]}".strip() for flag in flag_values(finding.flags) if flag not in overruled)
            agreeing.append(finding._replace(flags=" ".join(flags)))
    return agreeing


def _findings(seen: RankEvidence) -> list[Finding]:
    cause = next(filter(None, (rule(seen) for rule in _EXCLUSIVE)), None)
    found = [cause, *(rule(seen) for rule in _INDEPENDENT)]
    if not (cause and cause.workers):
        found.append(loader.idle_workers(seen))
    return [finding for finding in found if finding]


def _fast_note(history: History) -> tuple[str, ...]:
    loops = [view.loop for view in history.working_views.values() if view.loop]
    if ran := sorted({family.replace("_", " ") for loop in loops for family in loop.fast_families}):
        return (f"Families of --fast that ran: {', '.join(ran)}.",)
    return ("None of the faster operators was seen to run.",) if history.steps and "--fast" in history.job.flags else ()


def _notes(history: History, whole: Frame, ranks: list[RankEvidence]) -> tuple[str, ...]:
    """What is worth knowing and is no fault of the job's."""
    notes = []
    use = whole.all_ranks
    all_cpus = history.job.all_cpus(seen.view for seen in ranks)
    own = use.run + sum(seen.worker_cpu_seconds - seen.use.worker_run for seen in ranks)
    foreign = ratio(sum(whole.cpu_busy.get(cpu, 0) for cpu in all_cpus) - own, whole.seconds * len(all_cpus))
    if foreign > 0.15 and use.queued > 0.1 * use.run:
        notes.append(f"Other programs took {percent(foreign)} of this job's CPUs.")
    if misplaced := sum(history.job.misplaced(seen.view) for seen in ranks):
        notes.append(f"{misplaced} of the threads and workers ran outside their rank's planned CPUs.")
    if history.steps and whole.start > max(60, whole.seconds):
        notes.append(f"Training began after {time_span(whole.start)}; the timeline of --report shows that phase.")
    for seen in ranks:
        if seen.use.shard_idle_share >= 0.25 and seen.view.loop and (times := seen.view.loop.shard_seconds):
            notes.append(
                f"Shard {times.index(max(times))}{f' of rank {seen.view.rank}' * (len(ranks) > 1)} holds the others "
                "up. It has longer samples, or other programs use its cores."
            )
    sockets = {core.socket for core in history.job.machine.cores_within(all_cpus)}
    is_split = use.split_passes or use.whole_calls
    if len(ranks) == 1 < len(sockets) and not is_split and ranks[0].threads > ranks[0].cores / len(sockets):
        notes.append(
            f"One process spans {len(sockets)} sockets, so each thread finds much of the memory remote. "
            f"--split{', --ddp socket' * ranks[0].can_run_ddp} or --sockets {min(sockets)} is often faster."
        )
    return tuple(notes)
