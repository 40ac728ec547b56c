"""Causes in how threads meet CPUs: too many, too few, all on one, or held back by a quota."""

from __future__ import annotations

import math
from collections import Counter

from cpulaunch import cpulist
from cpulaunch.formatting import counted, percent
from cpulaunch.watch.diagnose.case import WAITING, Finding, RankCase
from cpulaunch.watch.frames import ratio

_BINDING = (
    "OpenMP binding (OMP_PROC_BIND, GOMP_CPU_AFFINITY, KMP_AFFINITY) or sched_setaffinity narrows the main "
    "thread, and what it starts later inherits that."
)


def _threads_flag(case: RankCase, threads: int) -> str:
    loop = case.view.loop
    return f"--threads {threads}" + (" --force-threads" if loop and loop.script_threads else "")


def _script_call(case: RankCase) -> tuple[str, ...]:
    loop = case.view.loop
    if loop and loop.script_threads:
        return (f"{loop.script_site} calls torch.set_num_threads({loop.script_threads})",)
    return ()


def inherited_mask(case: RankCase) -> Finding | None:
    crowd = _workers_on_one_core(case) or _threads_on_one_cpu(case)
    if not crowd:
        return None
    evidence = (f"{crowd}, though the job has CPUs {cpulist.render(case.scene.cpus_of(case.view))}",)
    advice = f"{_BINDING} Start the job without binding, and take any such call out of the script."
    return Finding(
        "inherited-mask",
        "An inherited mask crowds the work onto one CPU",
        evidence,
        advice,
        "--affinity none",
    )


def _workers_on_one_core(case: RankCase) -> str | None:
    workers = case.view.workers
    mask = frozenset(cpu for worker in workers for cpu in worker.mask)
    if len(workers) < 2 or case.cores < 2 or len(case.scene.machine.cores_within(mask)) > 1:
        return None
    # Workers placed on a loader core have a mask of their own, not the main thread's.
    if mask != case.view.threads[0].mask:
        return None
    return f"all {len(workers)} workers may run only on the main thread's CPU {cpulist.render(mask)}"


def _threads_on_one_cpu(case: RankCase) -> str | None:
    main = case.view.threads[0]
    if len(case.scene.machine.cores_within(main.mask)) != 1 or case.cores < 2:
        return None
    piles = Counter(thread.mask for thread in case.view.active_threads)
    pile = piles.pop(main.mask, 0)
    # With more threads than CPUs, a runtime that binds stacks them evenly.
    if pile <= max(len(main.mask), *piles.values(), 1) or (case.timed and case.threads > case.cpus):
        return None
    return (
        f"{pile} working threads may run only on CPU {cpulist.render(main.mask)}, "
        "as those of a second OpenMP runtime do"
    )


def oversubscribed(case: RankCase) -> Finding | None:
    use = case.use
    queued = ratio(use.queued, use.run + use.queued)
    if queued < 0.02:
        return None
    evidence = (
        f"{counted(case.threads, 'compute thread')} and {counted(case.workers, 'worker')} share "
        f"{counted(case.cpus, 'CPU')}",
        f"they queue for a CPU {percent(queued)} of the time that they could run",
    )
    title = "More threads than CPUs"
    # From outside, helpers such as gloo's may pass for compute threads.
    if case.threads > (case.cpus if case.timed else 1.5 * case.cpus):
        advice = "Use one compute thread per core."
        return Finding(
            "oversubscribed", title, (*evidence, *_script_call(case)), advice, _threads_flag(case, case.cores)
        )
    if not (_too_many_workers(case) or _workers_on_compute_cpus(case)):
        return None
    workers = min(case.fair_workers(), case.workers)
    advice = f"Split the CPUs by need: {counted(workers, 'worker')}, and the rest for compute."
    return Finding("oversubscribed", title, evidence, advice, case.split(workers))


def _computing_workers(case: RankCase) -> bool:
    return case.batch_cpu_seconds >= case.batch_blocked_seconds


def _worker_cpus(case: RankCase) -> float:
    """The CPUs that the workers would fill if the model never had to queue."""
    return ratio(case.worker_cpu_seconds, max(case.use.main_run, case.seconds - case.use.main_queued))


def _too_many_workers(case: RankCase) -> bool:
    return (
        case.workers >= 1.5 * case.cpus
        and case.workers * case.worker_demand > 1.2 * case.cpus
        and case.worker_cpu_seconds > case.use.trainer_run / 2
        and _computing_workers(case)
    )


def _workers_on_compute_cpus(case: RankCase) -> bool:
    """Each parallel region then waits for the compute thread that a worker has pushed aside."""
    model_is_busy = case.data_wait_share < WAITING if case.timed else case.main_demand > 0.8
    return (
        case.threads > 1
        and model_is_busy
        and case.threads + _worker_cpus(case) >= case.cpus + 0.5
        and case.demand >= 0.9 * case.cpus
    )


def throttled(case: RankCase) -> Finding | None:
    quota, whole = case.scene.cpu_quota, case.whole
    used = ratio(whole.job.run, whole.seconds)
    # Where the job uses little of the quota, something else in its container spends it.
    if not quota or whole.throttled_share < 0.2 or used < quota / 2:
        return None
    evidence = (
        f"the kernel paused the job in {percent(whole.throttled_share)} of the quota's periods",
        f"the quota is {quota:g} CPUs, for {counted(case.threads, 'compute thread')} and "
        f"{counted(case.workers, 'worker')}" + (" per rank" if len(whole.ranks) > 1 else ""),
        *_script_call(case),
    )
    for_compute = quota / len(whole.ranks) - ratio(case.worker_cpu_seconds, case.seconds)
    threads = max(1, min(case.threads, math.floor(for_compute + 0.05)))
    advice = "Run no more threads than the quota pays for, or raise the container's CPU limit."
    if threads == case.threads:
        advice = "Fewer threads will not help: raise the container's CPU limit, and the thread count with it."
    return Finding("throttled", "A CFS quota throttles the job", evidence, advice, _threads_flag(case, threads))


def idle_cores(case: RankCase) -> Finding | None:
    cores = case.cores
    if case.scene.cpu_quota:
        cores = min(cores, int(case.scene.cpu_quota / len(case.whole.ranks)))
    if case.scene.granted_cpus:
        cores = min(cores, case.scene.granted_cpus * case.cores // case.cpus // len(case.whole.ranks))
    if cores < 2 or case.use.wait_share >= WAITING or case.demand > 0.65 * cores:
        return None
    busy = f"on average {case.demand:.1f} of {cores} cores have work"
    if case.timed and case.threads <= 0.65 * cores:
        evidence = (busy, f"torch computes with {counted(case.threads, 'thread')}", *_script_call(case))
        return _few_threads(case, evidence, cores)
    if case.main_demand < 0.7:
        return None
    limit = case.view.environ.get("MKL_NUM_THREADS") or case.view.environ.get("OMP_NUM_THREADS", "")
    if not case.timed and limit.isdecimal() and int(limit) <= 0.65 * cores:
        return _few_threads(case, (busy, f"the environment limits torch to {counted(int(limit), 'thread')}"), cores)
    helpers = ratio(case.use.run - case.use.main_run, case.use.main_run * (cores - 1))
    if helpers > 0.25:
        return None
    serial = f"for each second of the main thread, each other core works {helpers:.2f} s"
    advice = (
        "The time goes to Python or to operations too small to share out. Ranks run such code side by side "
        "(the script must support DDP, and the global batch grows); "
        "or use a larger batch, or ask for fewer cores."
    )
    if not case.timed:
        advice += " torch.set_num_threads in the script looks the same from outside; --watch tells them apart."
    ranks = len(case.whole.ranks) * min(cores, 4)
    return Finding("serial-phase", "Cores idle while one thread works", (busy, serial), advice, f"--ddp {ranks}")


def _few_threads(case: RankCase, evidence: tuple[str, ...], cores: int) -> Finding:
    if _script_call(case):
        advice = "Take that call out, or let the planned count win over it."
        return Finding("script-threads", "The script lowers the thread count", evidence, advice, "--force-threads")
    advice = "Use one compute thread per core."
    return Finding("few-threads", "Too few threads for the cores", evidence, advice, f"--threads {cores}")
