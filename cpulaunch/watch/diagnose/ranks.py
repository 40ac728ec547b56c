"""One DDP rank that the others wait for."""

from __future__ import annotations

import math
from statistics import median

from cpulaunch.formatting import counted, percent
from cpulaunch.watch.diagnose.evidence import Finding, RankEvidence
from cpulaunch.watch.diagnose.loader import MAX_IO_WORKERS
from cpulaunch.watch.frames import ratio


def _data_seconds(seen: RankEvidence) -> float:
    """Waiting for data, less the part that the main thread spent making batches itself."""
    return seen.use.wait_seconds if seen.workers else seen.use.fetch_blocked_seconds


def _resting_seconds(seen: RankEvidence) -> float:
    """Asleep on something of its own, with the share lowered by its sampling error."""
    at_rest = seen.use.polls_at_rest
    return seen.seconds * ratio(at_rest - math.sqrt(at_rest), seen.use.polls)


def _waiting_share(seen: RankEvidence) -> float:
    unexplained = 1 - ratio(_own_seconds(seen) + seen.use.main_queued, seen.seconds)
    use = seen.use
    return min(unexplained, use.polls_at_lock / use.polls) if use.polls_at_rest else unexplained


def _own_seconds(seen: RankEvidence) -> float:
    """Time on the rank's own work. It sleeps through the rest, waiting for the other ranks' gradients."""
    return seen.use.main_run + max(_data_seconds(seen), _resting_seconds(seen))


def straggler(ranks: list[RankEvidence]) -> Finding | None:
    ranks = [seen for seen in ranks if seen.in_process_group]
    if len(ranks) < 2:
        return None
    slow = max(ranks, key=_own_seconds)
    others = [seen for seen in ranks if seen is not slow]
    excess = _own_seconds(slow) / max(median(map(_own_seconds, others)), slow.seconds / 100)
    asleep = median(map(_waiting_share, others))
    if excess < 1.5 or asleep < 0.2:
        return None
    rank = slow.view.rank
    evidence = [
        f"rank {rank} needs {excess:.1f} times as long for its own part of a step as the others",
        f"they wait for it {percent(asleep)} of the time",
    ]
    if _data_seconds(slow) - median(map(_data_seconds, others)) > _own_seconds(slow) / 4:
        evidence.append(f"rank {rank} waits for data {percent(slow.use.wait_share)} of the time")
        advice = "Its share of the data is slower to load. Give every rank enough workers for that."
        workers = min(MAX_IO_WORKERS, max(slow.workers_needed, slow.workers + 1))
        flags = f"--workers {workers}" if workers > slow.workers and not slow.iterable else ""
    elif _resting_seconds(slow) > slow.use.main_run / 2:
        evidence.append(f"rank {rank} itself sleeps {percent(_resting_seconds(slow) / slow.seconds)} of the time")
        advice = (
            "It waits on something of its own, such as logs or checkpoints on slow storage. Do that less often, "
            "or in a thread; with fewer ranks, fewer wait (the global batch shrinks)."
        )
        flags = f"--ddp {len(ranks) // 2}"
    elif slow.threads < (threads := max(seen.threads for seen in others)):
        evidence.append(f"rank {rank} has {counted(slow.threads, 'thread')}, the others {threads}")
        advice, flags = "Give all ranks the same number of threads.", f"--threads {threads} --force-threads"
    else:
        advice = (
            "It has more to compute: longer samples, or logging and validation that only it does. Even that "
            "out, or use fewer and wider ranks, whose cores all help (the global batch shrinks)."
        )
        flags = f"--ddp {len(ranks) // 2}"
    return Finding("straggler", f"Rank {rank} holds the others up", tuple(evidence), advice, flags, (rank,))
