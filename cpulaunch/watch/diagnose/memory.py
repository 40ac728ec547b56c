"""Causes in memory: pages on another NUMA node, and an allocator that faults them in again and again."""

from __future__ import annotations

from cpulaunch import cpulist
from cpulaunch.formatting import percent, size
from cpulaunch.watch.diagnose.case import Finding, RankCase
from cpulaunch.watch.frames import ratio
from cpulaunch.watch.procfs import PAGE_BYTES


def remote_memory(case: RankCase) -> Finding | None:
    held = sum(case.view.bytes_by_node.values())
    remote = case.scene.remote_bytes(case.view)
    if remote < 64 * 2**20 or remote < 0.3 * held:
        return None
    local = case.scene.nodes_of(case.view)
    evidence = (
        f"{size(remote)} of {size(held)} ({percent(remote / held)}) lie on node "
        f"{cpulist.render(set(case.view.bytes_by_node) - local)}, "
        f"while the CPUs are on node {cpulist.render(local)}",
    )
    advice = (
        "The pages were first touched from elsewhere, or spilled from a full node. Bind memory to the CPUs' "
        "node if the job fits there: under a strict binding a full node ends the job."
    )
    return Finding("remote-memory", "Much memory is on another NUMA node", evidence, advice, "--memory bind")


def page_faults(case: RankCase) -> Finding | None:
    use = case.use
    cpu_seconds = use.trainer_user + use.trainer_system
    in_kernel = ratio(use.trainer_system, cpu_seconds)
    rate = ratio(use.minor_faults, cpu_seconds)
    faulted = use.minor_faults * PAGE_BYTES
    # A job that is still growing faults each page in once; one that churns, many times over.
    if cpu_seconds < 0.5 or in_kernel < 0.15 or rate < 30_000 or faulted < 2 * case.view.rss_bytes:
        return None
    evidence = (
        f"{percent(in_kernel)} of the CPU time is spent in the kernel, with {rate:,.0f} page faults per CPU second",
        f"{size(faulted)} were faulted in, by a process that holds {size(case.view.rss_bytes)}",
    )
    advice = "The allocator hands freed tensors back to the kernel after each step. Use one that keeps them."
    better = "tcmalloc" if case.scene.allocator == "glibc" else "glibc"
    return Finding("page-faults", "Much time goes to page faults", evidence, advice, f"--allocator {better}")
