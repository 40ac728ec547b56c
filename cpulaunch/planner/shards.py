"""--split: divides a rank's compute threads among shards."""

from __future__ import annotations

from cpulaunch import cpulist
from cpulaunch.formatting import counted
from cpulaunch.model import Note, Shard, Share, Situation
from cpulaunch.planner.cores import by_count, per_domain
from cpulaunch.planner.features import release
from cpulaunch.planner.openmp import Binding
from cpulaunch.planner.variables import BINDING_VARIABLES, preloaded_allocator, users_value
from cpulaunch.settings import Settings

OLDEST_TORCH = "2.10"


def plan_shards(
    situation: Situation, settings: Settings, share: Share, notes: list[Note]
) -> tuple[tuple[Shard, ...], str]:
    """The shards, if any, and why."""
    per, version = settings.split, situation.runtime.torch_version
    if per is None or per == 1:
        return (), ""
    cores = situation.machine.cores_within(frozenset(share.compute_cpus))
    obstacles = {
        f"torch {version} is older than {OLDEST_TORCH}": version and release(version) < release(OLDEST_TORCH),
        "it needs Linux": situation.machine.system != "linux",
        "--compile and --ipex hide the model's operators": settings.compile or settings.ipex,
        "a rank has one thread": isinstance(per, str) and share.threads < 2,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        notes.append(Note("no-split", f"--split is off: {obstacle}", True))
        return (), ""
    domains = per_domain(cores, per, True, []) if isinstance(per, str) else []
    if isinstance(per, int):
        groups, why = by_count(cores, per, []), f"{per}, as asked; every call that can be split is split"
        if per > share.threads:
            text = f"{per} shards, but a rank has {counted(share.threads, 'thread')}; fewer shards would be faster"
            notes.append(Note("oversubscribed", text, True))
    elif 1 < len(domains) <= share.threads:
        groups, why = domains, f"one for each {per}, where split calls prove faster than whole ones"
    else:
        groups, why = by_count(cores, 2, []), "the two halves of the cores, where split calls prove faster"
    # Unpinned threads may still be kept to a whole socket. Any smaller part would be the one that every job picks.
    placed = share.pinned or (groups is domains and settings.affinity != "none")
    shards = []
    for group in groups:
        cpus = tuple(sorted(cpu for core in group for cpu in core.cpus))
        own = len(cpus) * share.threads // len(share.compute_cpus)
        threads = max(own if share.pinned and len(groups) <= len(cores) else share.threads // len(groups), 1)
        nodes = tuple(sorted({core.node for core in group}))
        shards.append(Shard(cpus, threads, nodes) if placed else Shard((), threads, ()))
    allocator = preloaded_allocator(situation) if settings.allocator in ("auto", "system") else settings.allocator
    if allocator == "tcmalloc" and len({shard.nodes for shard in shards}) > 1:
        text = "tcmalloc has one heap for all threads, and gives each shard other shards' memory; use glibc or jemalloc"
        notes.append(Note("shared-heap", text, True))
    return tuple(shards), why


def shards_binding(situation: Situation, settings: Settings, vendor: str, share: Share, notes: list[Note]) -> Binding:
    """OpenMP would pin every shard's team to the same first places. Left alone, a team inherits its shard's mask."""
    theirs = [name for name in BINDING_VARIABLES if users_value(situation, name)]
    if theirs := theirs + ["--affinity"] * (settings.affinity not in ("auto", "none")):
        notes.append(Note("conflict", f"--split places the threads itself, and wins over {', '.join(theirs)}", True))
    env = {} if vendor == "gnu" else {"KMP_AFFINITY": "disabled"}
    unset = tuple(name for name in BINDING_VARIABLES if name in situation.environ and name not in env)
    reason = f"each shard's threads on its own CPUs; all others on {cpulist.readable(share.cpus)}"
    return Binding(share._replace(pinned=False), env, unset, reason, automatic=True)
