"""Causes in how a rank uses CPUs and memory: thread counts, masks, quotas, data types, remote pages and page faults."""

from __future__ import annotations

import math
import statistics
from collections import Counter

from cpulaunch import cpulist
from cpulaunch.formatting import counted, percent, size, time_span
from cpulaunch.libraries import install_hint
from cpulaunch.watch.diagnose.evidence import WAITING, Finding, RankEvidence
from cpulaunch.watch.frames import ratio
from cpulaunch.watch.procfs import PAGE_BYTES

_BINDING = (
    "OpenMP binding (OMP_PROC_BIND, GOMP_CPU_AFFINITY, KMP_AFFINITY) or sched_setaffinity narrows the main "
    "thread, and what it starts later inherits that."
)
_GRAIN = 32768  # elements; torch gives a thread no fewer, as they would not pay for waking it
# A step that takes longer does more than its graph shows, as with a frozen encoder.
_TINY_STEP_SECONDS, _TINY_NODE_SECONDS = 0.005, 0.0002


def _threads_flag(seen: RankEvidence, threads: int) -> str:
    loop = seen.view.loop
    return f"--threads {threads}" + (" --force-threads" if loop and loop.script_threads else "")


def _script_call(seen: RankEvidence) -> tuple[str, ...]:
    loop = seen.view.loop
    if loop and loop.script_threads:
        return (f"{loop.script_site} calls torch.set_num_threads({loop.script_threads})",)
    return ()


def inherited_mask(seen: RankEvidence) -> Finding | None:
    stacked = _workers_on_one_core(seen) or _threads_on_one_cpu(seen)
    if not stacked:
        return None
    evidence = (f"{stacked}, though the job has CPUs {cpulist.render(seen.job.cpus_of(seen.view))}",)
    advice = f"{_BINDING} Start the job without binding, and take any such call out of the script."
    return Finding(
        "inherited-mask", "An inherited mask confines the work to one CPU", evidence, advice, "--affinity none"
    )


def _workers_on_one_core(seen: RankEvidence) -> str | None:
    workers = seen.view.workers
    mask = frozenset(cpu for worker in workers for cpu in worker.mask)
    if len(workers) < 2 or seen.cores < 2 or len(seen.job.machine.cores_within(mask)) > 1:
        return None
    # Workers placed on a loader core have a mask of their own, not the main thread's.
    if mask != seen.view.threads[0].mask:
        return None
    return f"all {len(workers)} workers may run only on the main thread's CPU {cpulist.render(mask)}"


def _threads_on_one_cpu(seen: RankEvidence) -> str | None:
    main = seen.view.threads[0]
    if len(seen.job.machine.cores_within(main.mask)) != 1 or seen.cores < 2:
        return None
    by_mask = Counter(thread.mask for thread in seen.view.active_threads)
    on_main = by_mask.pop(main.mask, 0)
    # With more threads than CPUs, a runtime that binds stacks them evenly.
    if on_main <= max(len(main.mask), *by_mask.values(), 1) or (seen.timed and seen.threads > seen.cpus):
        return None
    return (
        f"{on_main} working threads may run only on CPU {cpulist.render(main.mask)}, "
        "as those of a second OpenMP runtime do"
    )


def oversubscribed(seen: RankEvidence) -> Finding | None:
    use = seen.use
    queued = ratio(use.queued, use.run + use.queued)
    if queued < 0.02:
        return None
    evidence = (
        f"{counted(seen.threads, 'compute thread')} and {counted(seen.workers, 'worker')} share "
        f"{counted(seen.cpus, 'CPU')}",
        f"they queue for a CPU {percent(queued)} of the time that they could run",
    )
    title = "More threads than CPUs"
    # From outside, helpers such as gloo's may pass for compute threads.
    if seen.threads > (seen.cpus if seen.timed else 1.5 * seen.cpus):
        advice = "Use one compute thread per core."
        return Finding(
            "oversubscribed", title, (*evidence, *_script_call(seen)), advice, _threads_flag(seen, seen.compute_cores)
        )
    if not (_too_many_workers(seen) or _workers_on_compute_cpus(seen)):
        return None
    workers = min(seen.fair_workers(), seen.workers)
    advice = f"Split the CPUs by need: {counted(workers, 'worker')}, and the rest for compute."
    return Finding("oversubscribed", title, evidence, advice, seen.worker_flags(workers), workers=workers)


def _computing_workers(seen: RankEvidence) -> bool:
    return seen.batch_cpu_seconds >= seen.batch_blocked_seconds


def _worker_cpus(seen: RankEvidence) -> float:
    """The CPUs that the workers would fill if the model never had to queue."""
    return ratio(seen.worker_cpu_seconds, max(seen.use.main_run, seen.seconds - seen.use.main_queued))


def _too_many_workers(seen: RankEvidence) -> bool:
    return (
        seen.workers >= 1.5 * seen.cpus
        and seen.workers * seen.worker_demand > 1.2 * seen.cpus
        and seen.worker_cpu_seconds > seen.use.trainer_run / 2
        and _computing_workers(seen)
    )


def _workers_on_compute_cpus(seen: RankEvidence) -> bool:
    """Each parallel region then waits for the compute thread that a worker has pushed aside."""
    model_is_busy = seen.data_wait_share < WAITING if seen.timed else seen.main_demand > 0.8
    return (
        seen.threads > 1
        and model_is_busy
        and seen.threads + _worker_cpus(seen) >= seen.cpus + 0.5
        and seen.demand >= 0.9 * seen.cpus
    )


def throttled(seen: RankEvidence) -> Finding | None:
    quota, whole = seen.job.cpu_quota, seen.whole
    used = ratio(whole.all_ranks.run, whole.seconds)
    # Where the job uses little of the quota, something else in its container spends it.
    if not quota or whole.throttled_share < 0.2 or used < quota / 2:
        return None
    evidence = (
        f"the kernel paused the job in {percent(whole.throttled_share)} of the quota's periods",
        f"the quota is {quota:g} CPUs, for {counted(seen.threads, 'compute thread')} and "
        f"{counted(seen.workers, 'worker')}" + (" per rank" if len(whole.ranks) > 1 else ""),
        *_script_call(seen),
    )
    for_compute = quota / len(whole.ranks) - ratio(seen.worker_cpu_seconds, seen.seconds)
    threads = max(1, min(seen.threads, math.floor(for_compute + 0.05)))
    advice = "Run no more threads than the quota pays for, or raise the container's CPU limit."
    flags = _threads_flag(seen, threads)
    if threads == seen.threads:
        advice, flags = (
            "Fewer threads will not help: raise the container's CPU limit, and the thread count with it.",
            "",
        )
    return Finding("throttled", "A CFS quota throttles the job", evidence, advice, flags)


def _is_tiny_for(seen: RankEvidence, threads: int) -> bool:
    """Whether even the model's largest tensor has work for under half of so many threads."""
    loop = seen.view.loop
    if not (loop and loop.graph_nodes and loop.recent and seen.timed) or 2 * loop.largest_tensor >= _GRAIN * threads:
        return False
    step = statistics.median(seconds - waited for seconds, waited in loop.recent)
    return step < max(_TINY_STEP_SECONDS, _TINY_NODE_SECONDS * loop.graph_nodes)


def tiny_model(seen: RankEvidence) -> Finding | None:
    """OpenMP's idle threads spin, so such a job seems to use its cores well."""
    if not seen.view.loop or seen.threads < 2 or not _is_tiny_for(seen, seen.threads):
        return None
    largest = seen.view.loop.largest_tensor
    threads = max(1, largest // _GRAIN)
    evidence = (
        f"its largest tensor has {largest:,} elements, which is work for {counted(threads, 'thread')}",
        f"torch computes with {seen.threads}, and a step takes {time_span(seen.model_seconds)}",
        *_script_call(seen),
    )
    advice = (
        "Threads that have no work spin, and waking them can cost more than they save. Use fewer, and give the "
        "other cores to other runs with `cpulaunch sweep`. `cpulaunch tune` measures the best count."
    )
    return Finding(
        "tiny-model", "The model is too small for its threads", evidence, advice, _threads_flag(seen, threads)
    )


def slow_precision(seen: RankEvidence) -> Finding | None:
    dtype = seen.view.loop.slow_dtype if seen.view.loop else ""
    if not dtype:
        return None
    evidence = (f"the model multiplies in {dtype}, for which torch has no instructions on this processor",)
    advice = "That is several times slower than float32. Load the model in float32"
    advice += "." if seen.already_has("--fast") else ", or let --fast compute the products that way."
    return Finding("slow-precision", "16-bit products are emulated", evidence, advice, "--fast")


def idle_cores(seen: RankEvidence) -> Finding | None:
    cores = seen.compute_cores
    if seen.job.cpu_quota:
        cores = min(cores, int(seen.job.cpu_quota / len(seen.whole.ranks)))
    if seen.job.granted_cpus:
        cores = min(cores, seen.job.granted_cpus * seen.cores // seen.cpus // len(seen.whole.ranks))
    if cores < 2 or seen.use.wait_share >= WAITING or seen.demand > 0.65 * cores:
        return None
    if _is_tiny_for(seen, cores) or slow_precision(seen):  # more threads would not help, and Python is not to blame
        return None
    busy = f"on average {seen.demand:.1f} of {cores} cores have work"
    if seen.timed and seen.threads <= 0.65 * cores:
        evidence = (busy, f"torch computes with {counted(seen.threads, 'thread')}", *_script_call(seen))
        return _few_threads(seen, evidence, cores)
    if seen.main_demand < 0.7:
        return None
    limit = seen.view.environ.get("MKL_NUM_THREADS") or seen.view.environ.get("OMP_NUM_THREADS", "")
    if not seen.timed and limit.isdecimal() and int(limit) <= 0.65 * cores:
        return _few_threads(seen, (busy, f"the environment limits torch to {counted(int(limit), 'thread')}"), cores)
    helpers = ratio(seen.use.run - seen.use.main_run, seen.use.main_run * (cores - 1))
    if helpers > 0.25:
        return None
    serial = f"for each second of the main thread, each other core works {helpers:.2f} s"
    ranks = min(cores, seen.cores // (1 + seen.loader_cores), 4)
    if seen.can_run_ddp and ranks > 1:
        remedy = "Ranks run such code side by side (the global batch grows); or use"
        flags = f"--ddp {len(seen.whole.ranks) * ranks}"
    elif seen.already_has("--fast"):
        remedy, flags = "Use", ""
    else:
        remedy, flags = "--fast replaces some serial operators; or use", "--fast"
    advice = (
        f"The time goes to Python or to operations too small to share out. {remedy} a larger batch, or fewer cores."
    )
    if seen.job.from_outside:
        advice += " torch.set_num_threads in the script looks the same from outside; --watch tells them apart."
    return Finding("serial-phase", "Cores idle while one thread works", (busy, serial), advice, flags)


def _few_threads(seen: RankEvidence, evidence: tuple[str, ...], cores: int) -> Finding:
    if _script_call(seen):
        advice = "Take that call out, or let the planned count win over it."
        return Finding("script-threads", "The script lowers the thread count", evidence, advice, "--force-threads")
    advice = "Use one compute thread per core."
    return Finding("few-threads", "Too few threads for the cores", evidence, advice, f"--threads {cores}")


def remote_memory(seen: RankEvidence) -> Finding | None:
    held = sum(seen.view.bytes_by_node.values())
    remote = seen.job.remote_bytes(seen.view)
    if remote < 64 * 2**20 or remote < 0.3 * held:
        return None
    local = seen.job.nodes_of(seen.view)
    evidence = (
        f"{size(remote)} of {size(held)} ({percent(remote / held)}) lie on node "
        f"{cpulist.render(set(seen.view.bytes_by_node) - local)}, "
        f"while the CPUs are on node {cpulist.render(local)}",
    )
    advice = (
        "The pages were first touched from elsewhere, or spilled from a full node. Bind memory to the CPUs' "
        "node if the job fits there: under a strict binding a full node ends the job."
    )
    return Finding("remote-memory", "Much memory is on another NUMA node", evidence, advice, "--memory bind")


def page_faults(seen: RankEvidence) -> Finding | None:
    use = seen.use
    cpu_seconds = use.trainer_user + use.trainer_system
    in_kernel = ratio(use.trainer_system, cpu_seconds)
    rate = ratio(use.minor_faults, cpu_seconds)
    faulted = use.minor_faults * PAGE_BYTES
    # A job that is still growing faults each page in once; one that churns, many times over.
    if cpu_seconds < 0.5 or in_kernel < 0.15 or rate < 30_000 or faulted < 2 * seen.view.rss_bytes:
        return None
    evidence = (
        f"{percent(in_kernel)} of the CPU time is spent in the kernel, with {rate:,.0f} page faults per CPU second",
        f"{size(faulted)} were faulted in, by a process that holds {size(seen.view.rss_bytes)}",
    )
    advice = "Freed memory goes back to the kernel after each step. Use an allocator that keeps it."
    better = {"tensor": "glibc", "glibc": "tcmalloc"}.get(seen.job.allocator, "auto")
    if better != "auto":
        advice += f" {better} keeps NumPy's too, but needs more memory for large arrays of zeros."
    if better == "tcmalloc":
        advice += f" To install it: {install_hint(better)}."
    return Finding("page-faults", "Much time goes to page faults", evidence, advice, f"--allocator {better}")
