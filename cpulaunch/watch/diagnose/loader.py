"""Causes in the DataLoader: too few workers, too many, slow storage, and workers that restart."""

from __future__ import annotations

import math

from cpulaunch.formatting import counted, ordinal, percent, size, time_span
from cpulaunch.watch.diagnose.evidence import WAITING, Finding, RankEvidence
from cpulaunch.watch.frames import ratio

MAX_IO_WORKERS = 32  # each is a process with its own copy of the dataset object
MAX_PREFETCH = 64
_ONLY_IO = "More workers help only while they wait on I/O."


def _waiting(seen: RankEvidence) -> list[str]:
    use = seen.use
    evidence = [f"the model waits for data {percent(use.wait_share)} of the time"]
    if seen.workers > 1 and use.slow_in_rhythm >= max(3, use.slow_batches / 2):
        evidence.append(f"every {ordinal(seen.workers)} batch is slow, once per round of the workers")
    return evidence


def in_the_script(workers: int) -> str:
    return (
        "The dataset is iterable, so --workers would change which samples are seen; "
        f"set num_workers to {workers} in the script, if it shards its samples by worker."
    )


def _deeper_queue(seen: RankEvidence) -> str:
    return "--prefetch 8" if seen.workers and (not seen.view.loop or seen.view.loop.prefetch < 8) else ""


def starved(seen: RankEvidence) -> Finding | None:
    if not seen.timed:
        return _starved_from_outside(seen)
    needed = seen.workers_needed
    if seen.data_wait_share < WAITING or needed <= seen.workers or not seen.use.fetches:
        return None
    times = f"a batch takes {time_span(seen.batch_seconds)} to make and {time_span(seen.model_seconds)} to train on"
    return _more_workers(seen, [*_waiting(seen), times], needed)


def _starved_from_outside(seen: RankEvidence) -> Finding | None:
    if not seen.workers or seen.worker_demand < 0.85 or seen.main_demand > 0.6:
        return None
    # Under load a worker also wants a CPU all the time; then it does not use more of one than the model.
    per_worker = seen.use.worker_run / seen.workers
    if per_worker < 1.5 * seen.use.main_run:
        return None
    needed = math.ceil(1.2 * seen.use.worker_run / max(seen.use.main_run, per_worker / 16))
    busy = f"the workers are busy {percent(seen.worker_demand)} of the time, the model {percent(seen.main_demand)}"
    return _more_workers(seen, [busy], needed)


def _more_workers(seen: RankEvidence, evidence: list[str], needed: int) -> Finding:
    """The evidence, the advice and the flags name one count of workers: the one to use on these CPUs."""
    workers = min(max(min(needed, seen.fair_workers()), seen.workers + 1), seen.cpus)
    present = f"there {'is' if seen.workers == 1 else 'are'} {seen.workers}"
    if workers == needed:
        evidence[-1] += f", so {counted(needed, 'worker')} would keep up; {present}"
        advice = "Give the loader more workers, on CPUs of their own."
    else:
        evidence[-1] += f"; the loader has {counted(seen.workers, 'worker')}"
        here = f"Give the loader {counted(workers, 'worker')}; more would take CPUs that the model needs."
        if workers <= seen.workers:
            here = f"The workers already fill the {counted(seen.cpus, 'CPU')}."
        advice = (
            f"{here} To end the waiting, make samples cheaper (decode and resize them once, beforehand), "
            f"or ask for {max(needed + seen.threads, seen.cpus + 1)} CPUs."
        )
    if seen.iterable and workers > seen.workers:
        advice = in_the_script(workers)
    title, flags = "The loader starves the model", seen.worker_flags(workers)
    return Finding("starved-loader", title, tuple(evidence), advice, flags, workers=workers)


def slow_storage(seen: RankEvidence) -> Finding | None:
    if not seen.timed:
        return _slow_storage_from_outside(seen)
    early, late = _split_where_reads_slow_down(seen)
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
        code, title = ("page-cache", "Reads turned slow: the data outgrew the page cache, or storage slowed down")
        evidence.insert(
            0,
            f"for about {early.use.steps:.0f} batches, each waited only "
            f"{time_span(early.batch_blocked_seconds)} on I/O; the figures below are from after that",
        )
    if late.use.disk_read_bytes >= 2**20:
        evidence.append(f"{size(late.use.disk_read_bytes / late.seconds)}/s come from storage, not the page cache")
    cpu_bound_at = late.cpus * late.batch_seconds / max(late.batch_cpu_seconds, 1e-6)
    return _overlap_reads(late, code, title, evidence, min(late.workers_needed, math.ceil(cpu_bound_at)))


def _split_where_reads_slow_down(seen: RankEvidence) -> tuple[RankEvidence | None, RankEvidence]:
    """The fast start and the slow rest, if the run has them; else nothing and the whole run."""
    fetching = [seen.during([frame]) for frame in seen.frames]
    slow = seen.during(seen.frames[-max(2, len(seen.frames) // 4) :]).batch_blocked_seconds
    onset = next((i for i, part in enumerate(fetching) if part.batch_blocked_seconds >= slow / 2), 0)
    early, late = seen.during(seen.frames[:onset]), seen.during(seen.frames[onset:])
    if early.use.steps >= 20 and late.use.steps >= 10 and early.batch_blocked_seconds < slow / 5:
        return early, late
    return None, seen


def _slow_storage_from_outside(seen: RankEvidence) -> Finding | None:
    on_disk = ratio(seen.use.worker_disk_seconds, seen.use.worker_seconds)
    if on_disk < 0.5 or seen.main_demand > 0.8:
        return None
    evidence = [
        f"the workers were found waiting for storage {percent(on_disk)} of the time",
        f"the model is busy {percent(seen.main_demand)} of the time",
    ]
    needed = math.ceil(1.2 * seen.workers / max(seen.main_demand, 0.1))
    return _overlap_reads(seen, "slow-storage", "Samples wait on slow storage", evidence, needed)


def _overlap_reads(seen: RankEvidence, code: str, title: str, evidence: list[str], needed: int) -> Finding:
    workers = min(needed, MAX_IO_WORKERS)
    relief = "Else copy the data to a local disk, or ask for enough memory to cache it."
    if workers <= seen.workers:
        advice = f"More workers will hardly help; a deeper queue evens out the reads. {relief}"
        return Finding(code, title, tuple(evidence), advice, _deeper_queue(seen), workers=seen.workers)
    advice = f"{in_the_script(workers) if seen.iterable else 'Overlap the reads.'} {_ONLY_IO} {relief}"
    flags = _deeper_queue(seen) if seen.iterable else f"--workers {workers}"
    return Finding(code, title, tuple(evidence), advice, flags, workers=workers)


def stalls(seen: RankEvidence) -> Finding | None:
    use, loop = seen.use, seen.view.loop
    if not (loop and use.stalls and use.long_fetches) or use.stalls > use.steps / 10:
        return None
    if use.stall_seconds < max(0.1 * use.step_seconds, use.wait_seconds / 2):
        return None
    stall = use.stall_seconds / use.stalls
    workers = seen.workers or 2
    depth = min(MAX_PREFETCH, loop.prefetch + math.ceil(stall / seen.model_seconds / workers))
    evidence = (
        f"{use.stalls:.0f} of {use.steps:.0f} steps waited {time_span(stall)} on average for their batch, "
        f"which is {percent(ratio(use.stall_seconds, use.step_seconds))} of the time",
        f"the loader was blocked on I/O for over a second {counted(int(use.long_fetches), 'time')}",
    )
    advice = (
        f"Keep {depth * workers} batches ready to bridge a stall, if they fit in memory, or copy the data "
        f"to a local disk. {_ONLY_IO}"
    )
    flags = f"--prefetch {depth}"
    if seen.workers and depth <= loop.prefetch:
        advice, flags = "The queue of batches is already deep. Copy the data to a local disk.", ""
    elif not seen.workers and seen.iterable:
        advice, flags = f"{in_the_script(workers)} {advice}", ""
    elif not seen.workers:
        flags = f"--workers {workers} {flags}"
    return Finding("storage-stalls", "Storage stalls now and then", evidence, advice, flags, workers=workers)


def restarts(seen: RankEvidence) -> Finding | None:
    use, loop = seen.use, seen.view.loop
    share = ratio(use.epoch_wait_seconds, use.step_seconds)
    if not loop or loop.persistent or use.epochs < 3 or share < WAITING:
        return None
    # The first batch of an epoch must be made in any case; only the rest of its wait is the restart.
    if use.epoch_wait_seconds / use.epochs < 2 * seen.batch_seconds:
        return None
    evidence = (
        f"{use.epochs:.0f} epochs each began with a wait of "
        f"{time_span(use.epoch_wait_seconds / use.epochs)}, "
        f"which is {percent(share)} of the time",
    )
    advice = "Keep the workers from one epoch to the next."
    return Finding("worker-restarts", "Workers restart for every epoch", evidence, advice, "--persistent-workers")


def idle_workers(seen: RankEvidence) -> Finding | None:
    use = seen.use
    if seen.workers < 4:
        return None
    # Time that the model queued for a CPU would make the workers look idler than they are.
    unhindered = max(seen.seconds - use.trainer_queued, use.main_run, seen.seconds / 10)
    if seen.timed:
        if seen.data_wait_share > WAITING / 2 or not use.fetches:
            return None
        working = seen.batch_seconds * use.steps / unhindered
    else:
        if seen.main_demand < 0.8:  # the model may be waiting for reads that sleep
            return None
        working = (use.worker_run + use.worker_disk_seconds) / unhindered
    enough = max(2, math.ceil(1.5 * working))
    if enough > seen.workers / 2:
        return None
    evidence = (f"{seen.workers} workers each work {percent(working / seen.workers)} of the time; {enough} would do",)
    flags = " ".join([f"--workers {enough}"] * (not seen.iterable) + ["--loader-cores 0"] * bool(seen.loader_cores))
    advice = "Use fewer workers, and leave their cores and memory to compute."
    advice += f" {in_the_script(enough)}" * seen.iterable
    return Finding("idle-workers", "Most workers have nothing to do", evidence, advice, flags, workers=enough)
