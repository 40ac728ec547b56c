"""Causes in the DataLoader: too few workers, too many, slow storage, and workers that restart."""

from __future__ import annotations

import math

from cpulaunch.formatting import counted, ordinal, percent, size, time_span
from cpulaunch.watch.diagnose.case import WAITING, Finding, RankCase
from cpulaunch.watch.frames import ratio

MAX_IO_WORKERS = 32  # each is a process with its own copy of the dataset object
MAX_PREFETCH = 64
_ITERABLE = "The dataset is iterable, so --workers would change which samples are seen; set num_workers to"
_ONLY_IO = "More workers help only while they wait on I/O."


def _waiting(case: RankCase) -> list[str]:
    use = case.use
    evidence = [f"the model waits for data {percent(use.wait_share)} of the time"]
    if case.workers > 1 and use.slow_in_rhythm >= max(3, use.slow_batches / 2):
        evidence.append(f"every {ordinal(case.workers)} batch is slow, once per round of the workers")
    return evidence


def _iterable(case: RankCase) -> bool:
    return bool(case.view.loop and case.view.loop.iterable)


def starved(case: RankCase) -> Finding | None:
    if not case.timed:
        return _starved_from_outside(case)
    needed = case.workers_needed
    if case.data_wait_share < WAITING or needed <= case.workers or not case.use.fetches:
        return None
    evidence = [
        *_waiting(case),
        f"a batch takes {time_span(case.batch_seconds)} to make and "
        f"{time_span(case.model_seconds)} to train on, "
        f"so {counted(needed, 'worker')} would keep up; "
        f"there {'is' if case.workers == 1 else 'are'} {case.workers}",
    ]
    return _more_workers(case, evidence, needed)


def _starved_from_outside(case: RankCase) -> Finding | None:
    if not case.workers or case.worker_demand < 0.85 or case.main_demand > 0.6:
        return None
    # Under load a worker also wants a CPU all the time; then it does not use more of one than the model.
    per_worker = case.use.worker_run / case.workers
    if per_worker < 1.5 * case.use.main_run:
        return None
    needed = math.ceil(1.2 * case.use.worker_run / max(case.use.main_run, per_worker / 16))
    evidence = [
        f"the workers are busy {percent(case.worker_demand)} of the time, the model {percent(case.main_demand)}",
        f"about {needed} workers would keep up; there {'is' if case.workers == 1 else 'are'} {case.workers}",
    ]
    return _more_workers(case, evidence, needed)


def _more_workers(case: RankCase, evidence: list[str], needed: int) -> Finding:
    fitting = min(needed, case.fair_workers())
    if fitting > case.workers:
        advice, flags = "Give the loader more workers, on CPUs of their own.", case.split(fitting)
    elif case.workers < case.cpus:
        advice, flags = "Give the loader one more worker, and measure.", case.split(case.workers + 1)
    else:
        advice = (
            f"The workers already fill the {counted(case.cpus, 'CPU')}. Make samples cheaper (decode and "
            f"resize them once, beforehand), or ask for {needed + case.threads} "
            f"CPUs and use --workers {needed} there."
            " Here, only keeping compute threads out of their way is left."
        )
        flags = case.split(case.cpus)
    if _iterable(case):
        advice = f"{_ITERABLE} {max(fitting, case.workers + 1)} in the script, if it shards its samples by worker."
        flags = case.split(max(fitting, 1))
    return Finding("starved-loader", "The loader starves the model", tuple(evidence), advice, flags)


def slow_storage(case: RankCase) -> Finding | None:
    if not case.timed:
        return _slow_storage_from_outside(case)
    early, late = _split_where_reads_slow_down(case)
    if late.data_wait_share < WAITING or late.batch_blocked_seconds < late.batch_cpu_seconds:
        return None
    # Workers that queue for a CPU also keep the model waiting; the blocked time must explain the wait.
    if late.workers_needed <= late.workers:
        return None
    evidence = [
        *_waiting(late),
        f"making a batch takes {time_span(late.batch_cpu_seconds)} of CPU and "
        f"{time_span(late.batch_blocked_seconds)} of waiting on I/O; training on it, "
        f"{time_span(late.model_seconds)}",
    ]
    code, title = "slow-storage", "Samples wait on slow storage"
    if early:
        code, title = (
            "page-cache",
            "Reads turned slow: the data outgrew the page cache, or storage slowed down",
        )
        evidence.insert(
            0,
            f"for about {early.use.steps:.0f} batches, each waited only "
            f"{time_span(early.batch_blocked_seconds)} on I/O; the figures below are from after that",
        )
    if late.use.disk_read_bytes >= 2**20:
        evidence.append(f"{size(late.use.disk_read_bytes / late.seconds)}/s come from storage, not the page cache")
    cpu_bound_at = late.cpus * late.batch_seconds / max(late.batch_cpu_seconds, 1e-6)
    return _overlap_reads(late, code, title, evidence, min(late.workers_needed, math.ceil(cpu_bound_at)))


def _split_where_reads_slow_down(case: RankCase) -> tuple[RankCase | None, RankCase]:
    """The fast start and the slow rest, if the run has them; else nothing and the whole run."""
    fetching = [case.during([frame]) for frame in case.frames]
    slow = case.during(case.frames[-max(2, len(case.frames) // 4) :]).batch_blocked_seconds
    onset = next((i for i, part in enumerate(fetching) if part.batch_blocked_seconds >= slow / 2), 0)
    early, late = case.during(case.frames[:onset]), case.during(case.frames[onset:])
    if early.use.steps >= 20 and late.use.steps >= 10 and early.batch_blocked_seconds < slow / 5:
        return early, late
    return None, case


def _slow_storage_from_outside(case: RankCase) -> Finding | None:
    on_disk = ratio(case.use.worker_disk_seconds, case.use.worker_seconds)
    if on_disk < 0.5 or case.main_demand > 0.8:
        return None
    evidence = [
        f"the workers were found waiting for storage {percent(on_disk)} of the time",
        f"the model is busy {percent(case.main_demand)} of the time",
    ]
    needed = math.ceil(1.2 * case.workers / max(case.main_demand, 0.1))
    return _overlap_reads(case, "slow-storage", "Samples wait on slow storage", evidence, needed)


def _overlap_reads(case: RankCase, code: str, title: str, evidence: list[str], needed: int) -> Finding:
    workers = min(needed, MAX_IO_WORKERS)
    relief = "Else copy the data to a local disk, or ask for enough memory to cache it."
    if _iterable(case):
        advice = f"{_ITERABLE} {workers} in the script, if it shards its samples by worker. {_ONLY_IO} {relief}"
        flags = "--prefetch 8"
    elif workers > case.workers:
        advice, flags = f"Overlap the reads. {_ONLY_IO} {relief}", f"--workers {workers}"
    else:
        advice, flags = (
            f"More workers will hardly help; a deeper queue evens out the reads. {relief}",
            "--prefetch 8",
        )
    return Finding(code, title, tuple(evidence), advice, flags)


def stalls(case: RankCase) -> Finding | None:
    use, loop = case.use, case.view.loop
    if not (loop and use.stalls and use.long_fetches) or use.stalls > use.steps / 10:
        return None
    if use.stall_seconds < max(0.1 * use.step_seconds, use.wait_seconds / 2):
        return None
    stall = use.stall_seconds / use.stalls
    workers = case.workers or 2
    depth = min(MAX_PREFETCH, loop.prefetch + math.ceil(stall / case.model_seconds / workers))
    evidence = (
        f"{use.stalls:.0f} of {use.steps:.0f} steps waited {time_span(stall)} on average for their batch, "
        f"which is {percent(ratio(use.stall_seconds, use.step_seconds))} of the time",
        f"the loader was blocked on I/O for over a second {counted(int(use.long_fetches), 'time')}",
    )
    advice = (
        f"Keep {depth * workers} batches ready to bridge a stall, if they fit in memory, or copy the data "
        f"to a local disk. {_ONLY_IO}"
    )
    flags = f"--prefetch {depth}" if case.workers else f"--workers {workers} --prefetch {depth}"
    return Finding("storage-stalls", "Storage stalls now and then", evidence, advice, flags)


def restarts(case: RankCase) -> Finding | None:
    use, loop = case.use, case.view.loop
    share = ratio(use.epoch_wait_seconds, use.step_seconds)
    if not loop or loop.persistent or use.epochs < 3 or share < WAITING:
        return None
    # The first batch of an epoch must be made in any case; only the rest of its wait is the restart.
    if use.epoch_wait_seconds / use.epochs < 2 * case.batch_seconds:
        return None
    evidence = (
        f"{use.epochs:.0f} epochs each began with a wait of "
        f"{time_span(use.epoch_wait_seconds / use.epochs)}, "
        f"which is {percent(share)} of the time",
    )
    advice = "Keep the workers from one epoch to the next."
    return Finding("worker-restarts", "Workers restart for every epoch", evidence, advice, "--persistent-workers")


def idle_workers(case: RankCase) -> Finding | None:
    use = case.use
    if case.workers < 4:
        return None
    # Time that the model queued for a CPU would make the workers look idler than they are.
    unhindered = max(case.seconds - use.trainer_queued, use.main_run, case.seconds / 10)
    if case.timed:
        if case.data_wait_share > WAITING / 2 or not use.fetches:
            return None
        working = case.batch_seconds * use.steps / unhindered
    else:
        if case.main_demand < 0.8:  # the model may be waiting for reads that sleep
            return None
        working = (use.worker_run + use.worker_disk_seconds) / unhindered
    enough = max(2, math.ceil(1.5 * working))
    if enough > case.workers / 2:
        return None
    evidence = (f"{case.workers} workers each work {percent(working / case.workers)} of the time; {enough} would do",)
    share = case.share
    kept_back = share is not None and share.threads < case.cores and len(share.loader_cpus) < len(share.cpus)
    flags = f"--workers {enough}" + (" --loader-cores 0" if kept_back else "")
    advice = "Use fewer workers, and leave their cores and memory to compute."
    if _iterable(case):
        advice, flags = (
            f"{_ITERABLE} {enough} in the script, and leave the cores to compute.",
            "--loader-cores 0",
        )
    return Finding("idle-workers", "Most workers have nothing to do", evidence, advice, flags)
