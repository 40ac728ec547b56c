"""Puts the planner's parts together."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cpulaunch.errors import UserError
from cpulaunch.libraries import LIBRARIES, openmp_vendor
from cpulaunch.model import LOOPBACK, Note, Plan, RankGroup, RankPlan, Situation
from cpulaunch.planner.allocator import Allocator, plan_allocator
from cpulaunch.planner.features import plan_features
from cpulaunch.planner.openmp import NAMES, OpenMP, choose_openmp, plan_binding, plan_spin, spin_adapts
from cpulaunch.planner.placement import numactl_prefix, place, plan_memory
from cpulaunch.planner.shards import plan_shards, shards_binding
from cpulaunch.planner.variables import preloaded, preloaded_allocator, thread_variables, users_value
from cpulaunch.settings import Settings

_PLACEHOLDER_PORT = 29500  # a launch finds a free one


def make_plan(situation: Situation, settings: Settings, command: Sequence[str] = ("python",)) -> Plan:
    situation = situation._replace(environ={**situation.environ, **dict(settings.env)})
    notes: list[Note] = []
    shares, reasons = place(situation, settings, notes)
    mode = _mode(situation, settings)
    openmp = choose_openmp(situation, settings.omp, notes)
    allocator = plan_allocator(situation, settings, notes)
    reasons["openmp"] = f"{NAMES[openmp.vendor]}: {openmp.reason}"
    reasons["allocator"] = f"{allocator.name}: {allocator.reason}"
    common = {
        **dict(settings.env),
        **allocator.env,
        **_preload(situation, settings, allocator, openmp),
        **plan_spin(situation, settings.spin, openmp.vendor, notes),
        **_temp_dir(situation, notes),
    }
    ranks = []
    for index, share in enumerate(shares):
        said = notes if index == 0 else []  # the same words would follow for each rank
        shards, shards_reason = plan_shards(situation, settings, share, said)
        binding = (shards_binding if shards else plan_binding)(situation, settings, openmp.vendor, share, said)
        share = binding.share
        memory, memory_reason = plan_memory(situation, share, settings.memory, said)
        reasons.setdefault("affinity", binding.reason)
        reasons.setdefault("memory", memory_reason)
        threads = thread_variables(situation, share.threads, settings.threads is not None, said)
        env = {**common, **threads, **binding.env, **_identity(situation, settings, mode, index, len(shares))}
        if (settings.threads or settings.smt) and share.threads > len(
            situation.machine.cores_within(frozenset(share.cpus))
        ):
            # torch asks MKL for its thread count, and MKL would stop at the physical cores.
            env["MKL_DYNAMIC"] = users_value(situation, "MKL_DYNAMIC") or "false"
        hooks, feature_notes = plan_features(settings, situation, share)
        said += feature_notes
        ours = {
            name: value for name, value in {**threads, **binding.env}.items() if value != users_value(situation, name)
        }
        hooks["threads"] = {
            "ours": {name: ours[name] for name in threads if name in ours},
            "defaults": settings.threads is None,
            "cpus": len(share.cpus),
            "strict": not binding.automatic,
            "ranks": situation.outer.local_world_size if situation.outer else len(shares) * (mode == "ddp"),
            "force": settings.force_threads,
            "quiet": settings.quiet,
        }
        if situation.machine.system == "linux":
            hooks["placement"] = {
                "cpus": share.cpus,
                "loader": share.loader_cpus,
                "own_cores": settings.loader_cores > 0,
                "threads": share.threads,
                "automatic": binding.automatic,
                "adaptive_spin": spin_adapts(situation, settings.spin, openmp.vendor),
                "pinned": share.pinned,
                "ours": ours,
            }
            if mode in ("ddp", "outer"):
                hooks["gloo"] = {"single_thread": share.threads == 1, "own_ranks": mode == "ddp"}
            if preloads := _preloads_to_verify(allocator, openmp):
                hooks["preloads"] = preloads
            if allocator.name != "system":
                limits = [(size if path else size // len(shares), path) for size, path in situation.grant.memory_limits]
                hooks["memory"] = {
                    "allocator": allocator.name,
                    "knobs": allocator.knobs,
                    "huge_pages": settings.huge_pages and situation.runtime.huge_pages != "never",
                    "limits": limits,
                }
        if shards:
            reasons.setdefault("shards", shards_reason)
            hooks["split"] = {
                "shards": [(shard.cpus, shard.threads) for shard in shards],
                "forced": isinstance(settings.split, int),
                "quiet": settings.quiet,
            }
        if mode == "ddp":
            hooks["rank_checks"] = {"solo": settings.allow_solo_ranks}
        binds = memory.policy != "default" or set(share.cpus) != situation.grant.cpus
        numactl = situation.runtime.numactl if settings.numactl and binds else None
        prefix = numactl_prefix(numactl, share, memory) if numactl else ()
        rank, local_rank = (situation.outer.rank, situation.outer.local_rank) if situation.outer else (index, index)
        unset = (*binding.unset, *(["LD_PRELOAD"] if env.get("LD_PRELOAD") == "" else []))
        env = {name: value for name, value in env.items() if name not in unset}
        # torchrun fills in this placeholder.
        words = [word.replace("${local_rank}", str(index)) for word in command] if mode == "ddp" else command
        ranks.append(RankPlan(rank, local_rank, share, memory, env, unset, (*prefix, *words), hooks, shards=shards))
    if situation.machine.system != "linux":
        text = f"on {situation.machine.system} only threads are set: pinning, NUMA and allocators need Linux"
        notes.append(Note("not-linux", text, True))
    notes += situation.batch.notes if situation.batch else ()
    size = situation.outer.world_size if situation.outer else len(ranks) if mode == "ddp" else 1
    return Plan(_kept(ranks, settings, mode), size, mode, openmp.vendor, allocator.name, reasons, tuple(notes))


def _mode(situation: Situation, settings: Settings) -> str:
    if situation.outer:
        return "outer"
    return "ddp" if settings.starts_ranks else "instances" if settings.starts_instances else "single"


def _kept(ranks: list[RankPlan], settings: Settings, mode: str) -> tuple[RankPlan, ...]:
    if settings.only_rank is None:
        return tuple(ranks)
    if mode == "ddp":
        raise UserError("--only-rank would leave a DDP world waiting for the others; use it with --instances")
    if settings.only_rank >= len(ranks):
        raise UserError(f"--only-rank {settings.only_rank} does not exist; choose from 0 to {len(ranks) - 1}")
    return (ranks[settings.only_rank],)


def _identity(situation: Situation, settings: Settings, mode: str, index: int, count: int) -> dict[str, str]:
    """What tells a process which of several it is. A lone process gets nothing: LOCAL_RANK misleads frameworks."""
    if mode == "instances":
        return {"CPULAUNCH_INSTANCE": str(index), "CPULAUNCH_INSTANCE_COUNT": str(count)}
    if mode == "single":
        return {}
    # Without it, Accelerate and the Transformers Trainer let each rank train alone.
    env = {"ACCELERATE_USE_CPU": users_value(situation, "ACCELERATE_USE_CPU") or "true"}
    if situation.outer:
        return {**env, **situation.outer.env}
    group = RankGroup(settings.master_addr or LOOPBACK, settings.master_port or _PLACEHOLDER_PORT, count)
    return {**env, **group.variables(index, count, settings.role, settings.max_restarts)}


def _preload(situation: Situation, settings: Settings, allocator: Allocator, openmp: OpenMP) -> dict[str, str]:
    """The user's libraries stay first, except an allocator or runtime that a flag replaces."""
    theirs = preloaded(situation)
    rival = preloaded_allocator(situation) if allocator.name != "system" else None
    kept = [
        path
        for path in theirs
        if not (rival and rival != allocator.name and rival in os.path.basename(path))
        and (settings.omp == "auto" or openmp_vendor(path) in (None, openmp.vendor))
    ]
    paths = [*kept, *filter(None, [allocator.preload, openmp.preload])]
    return {} if paths == theirs else {"LD_PRELOAD": ":".join(paths)}


def _preloads_to_verify(allocator: Allocator, openmp: OpenMP) -> dict[str, tuple[str, str]]:
    found = {}
    if allocator.name in LIBRARIES:
        found[f"--allocator {allocator.name}"] = ("posix_memalign", allocator.name)
    if openmp.preload:
        found[f"--omp {openmp.vendor}"] = ("GOMP_parallel", os.path.basename(openmp.preload))
    return found


def _temp_dir(situation: Situation, notes: list[Note]) -> dict[str, str]:
    unfit, local = situation.runtime.network_tmp, situation.runtime.local_tmp
    if unfit is None:
        return {}
    outcome = f"using {local}" if local else "no local one was found, so set TMPDIR"
    notes.append(Note("temp-dir", f"the temp dir {unfit} is on the network or too long for sockets; {outcome}", True))
    return {"TMPDIR": local} if local else {}
