"""Builds what a watcher would have seen of a job on a machine that is not at hand."""

from cpulaunch.planner.build import make_plan
from cpulaunch.settings import Settings
from cpulaunch.watch.frames import Frame, LoopView, RankView, Sample, Tally, ThreadView, WorkerView
from cpulaunch.watch.job import History, WatchedJob
from tests.machines import situation


def history(hardware, use, workers=0, settings=None, outside=False, command="train.py", pages=None, job=None, **loop):
    """Ten seconds of a job. `use` is one second of a rank, or a function from its rank to that."""
    plan = make_plan(situation(hardware), settings or Settings())
    shares = {rank.local_rank: rank.share for rank in plan.ranks}
    flags = tuple(settings.flags()) if settings else ()
    job = {"has_ddp_code": True, **(job or {})}
    seen = History(WatchedJob(command, hardware, {} if outside else shares, flags=flags, **job))
    tallies = {rank: use(rank) if callable(use) else use for rank in shares}
    views = {
        rank: _view(rank, share, workers, pages or {}, None if outside else {"distributed": len(shares) > 1, **loop})
        for rank, share in shares.items()
    }
    periods = (10, 5) if "cpu_quota" in job else (0, 0)  # half of them throttled
    for second in range(10):
        seen.add(Sample(Frame(second, 1, tallies, dict.fromkeys(hardware.cpus, 0.5), *periods), views))
    return seen


def _view(rank, share, workers, pages, loop):
    mask = frozenset(share.cpus)
    defaults = {"recent": ((0.1, 0.0), (0.3, 0.2)) * 50, "threads": share.threads}
    defaults |= {"script_threads": 0, "script_site": "", "workers": workers, "prefetch": 2}
    defaults |= {"iterable": False, "persistent": False}
    return RankView(
        rank=rank,
        ranks=1,
        pid=1000 + rank,
        threads=tuple(ThreadView(cpu, "python", cpu, mask, 1.0, 1.0) for cpu in share.compute_cpus),
        workers=tuple(WorkerView(index, "busy", share.loader_cpus[0], mask) for index in range(workers)),
        rss_bytes=sum(pages.values()) or 1 << 30,
        bytes_by_node=pages,
        loop=None if loop is None else LoopView(**{**defaults, **loop}),
        environ={},
    )


def second(threads, workers=0, steps=10, waiting=0.0, batch_cpu=0.0, batch_blocked=0.0, **counts):
    """A rank whose compute threads all work whenever it is not waiting for data."""
    usual = {
        "main_run": 1 - waiting,
        "trainer_run": threads * (1 - waiting),
        "worker_run": steps * batch_cpu,
        "worker_seconds": workers,
        "steps": steps,
        "step_seconds": 1,
        "wait_seconds": waiting,
        "fetches": steps,
        "fetch_cpu_seconds": steps * batch_cpu,
        "fetch_blocked_seconds": steps * batch_blocked,
    }
    return Tally(**{**usual, **counts})
