"""Pinning and spin time, in the dialect of the OpenMP runtime that will really load."""

from __future__ import annotations

from typing import NamedTuple

from cpulaunch import cpulist
from cpulaunch.errors import UserError, shown
from cpulaunch.libraries import missing_library
from cpulaunch.model import Note, Share, Situation
from cpulaunch.planner.places import Place, cut, read_places, write_places
from cpulaunch.planner.variables import BINDING_VARIABLES, SPIN_VARIABLES, preloaded_openmp, users_value
from cpulaunch.settings import AFFINITY_PRESETS, Settings

NAMES = {"gnu": "GNU OpenMP", "intel": "Intel OpenMP", "llvm": "LLVM OpenMP"}
# The variable that a runtime obeys when several are set comes first.
_GNU_ORDER = ("OMP_PLACES", "GOMP_CPU_AFFINITY")
_KMP_ORDER = ("KMP_AFFINITY", "GOMP_CPU_AFFINITY", "OMP_PLACES")
_SPINS_PER_MILLISECOND = 100_000  # libgomp's own estimate
_KMP_BLOCKTIME = "1"


class OpenMP(NamedTuple):
    vendor: str
    preload: str | None
    reason: str


class Binding(NamedTuple):
    share: Share  # with the user's own CPU list, where that decides
    env: dict[str, str]
    unset: tuple[str, ...]
    reason: str
    automatic: bool = False  # nobody asked for it, so it yields to what the script does


def choose_openmp(situation: Situation, wanted: str, notes: list[Note]) -> OpenMP:
    theirs, own = preloaded_openmp(situation), situation.runtime.openmp
    if wanted in ("auto", theirs or own) or situation.machine.system != "linux":
        return OpenMP(theirs or own, None, "it is in your LD_PRELOAD" if theirs else "torch brings it")
    if theirs:
        notes.append(Note("conflict", f"--omp {wanted} wins over the {NAMES[theirs]} in your LD_PRELOAD", True))
    if wanted == own:
        return OpenMP(own, None, "as asked")
    if wanted not in situation.runtime.libraries:
        raise missing_library("--omp", wanted, situation.runtime)
    return OpenMP(wanted, situation.runtime.libraries[wanted], "preloaded, as asked")


def plan_binding(situation: Situation, settings: Settings, vendor: str, share: Share, notes: list[Note]) -> Binding:
    theirs = {name: value for name in BINDING_VARIABLES if (value := users_value(situation, name))}
    if situation.machine.system != "linux":
        return Binding(share, {}, (), "this system cannot pin threads")
    if settings.affinity != "auto":
        if theirs:
            notes.append(Note("conflict", f"--affinity wins over {', '.join(theirs)}", True))
        raw = settings.affinity not in AFFINITY_PRESETS
        binding = _their_binding(_raw(settings.affinity, vendor), vendor, share, notes) if raw else None
        binding = binding or _our_binding(vendor, share, settings.affinity)
    else:
        if vendor == "gnu" and "KMP_AFFINITY" in theirs:
            text = "KMP_AFFINITY has no effect: torch loads GNU OpenMP here (--omp intel would obey it)"
            notes.append(Note("inert", text, True))
        acting = {name: value for name, value in theirs.items() if vendor != "gnu" or name != "KMP_AFFINITY"}
        binding = _their_binding(acting, vendor, share, notes) if acting else None
        if not binding and situation.grant.address_space_limited:
            reason = "not pinned: under `ulimit -v` there is no room for the thread that undoes it beside other jobs"
            binding = Binding(share._replace(pinned=False), {}, (), reason, automatic=True)
        binding = binding or _our_binding(vendor, share, "auto")
        # Inert here, but another library may bring the runtime that obeys it.
        for name in theirs.keys() - acting.keys():
            binding.env.update(_inside({name: theirs[name]}, share, [])[0])
    unset = tuple(name for name in BINDING_VARIABLES if name in situation.environ and name not in binding.env)
    return binding._replace(unset=unset)


def _raw(value: str, vendor: str) -> dict[str, str]:
    """The variable that a raw --affinity value is meant for."""
    if value.lower() in ("close", "spread"):
        return {"OMP_PROC_BIND": value, "OMP_PLACES": "cores"}
    if value[0].isdigit():
        name = "GOMP_CPU_AFFINITY"
    elif value[0] == "{" or value.lower().startswith(("cores", "threads", "sockets", "ll_caches", "numa_domains")):
        name = "OMP_PLACES"
    elif vendor == "gnu":
        raise UserError(f"--affinity {shown(value)} is a KMP_AFFINITY value, which GNU OpenMP ignores; add --omp intel")
    else:
        name = "KMP_AFFINITY"
    try:
        read_places(name, value)
    except ValueError:
        raise UserError(
            f"--affinity {shown(value)} is not a valid {name}; write CPUs like 0-3,8 or {{0}},{{1}}"
        ) from None
    return {name: value}


def _our_binding(vendor: str, share: Share, preset: str) -> Binding:
    if not share.pinned:
        why = (
            "as asked" if preset == "none" else "the threads do not match the cores, and jobs would pile onto the first"
        )
        return Binding(share, {}, (), f"not pinned: {why}", automatic=True)
    places: list[Place] = [(cpu,) for cpu in share.compute_cpus]
    reason = f"{preset}: each thread on its own CPU"
    if preset == "auto":
        # All that the main thread starts inherits its place, so that place is the whole share.
        places[0] = share.cpus
        reason = "each thread on its own core; the main thread, whose mask all children inherit, stays free"
    if vendor == "gnu":
        env = {"OMP_PLACES": write_places("OMP_PLACES", places), "OMP_PROC_BIND": "close"}
    else:
        env = {"KMP_AFFINITY": write_places("KMP_AFFINITY", places)}
    return Binding(share, env, (), reason, automatic=preset == "auto")


def _inside(theirs: dict[str, str], share: Share, notes: list[Note]) -> tuple[dict[str, str], dict[str, list[Place]]]:
    """The variables with their CPU lists cut to the share, since OpenMP would leave the mask; and those lists."""
    env, lists = {}, {}
    for name, value in theirs.items():
        try:
            places = read_places(name, value)
        except ValueError:
            notes.append(Note("conflict", f"{name}={shown(value)} is not a CPU list, and is dropped", True))
            continue
        kept = cut(places or [], share.cpus)
        if places is None or kept == places:
            env[name] = value
        elif kept:
            env[name] = write_places(name, kept, value)
            inside = cpulist.render(cpu for place in kept for cpu in place)
            notes.append(Note("cut", f"{name} names CPUs outside this rank's share, and is cut to {inside}", True))
        else:
            notes.append(Note("cut", f"{name} names none of this rank's CPUs, and is dropped", True))
        if kept:
            lists[name] = kept
    return env, lists


def _their_binding(theirs: dict[str, str], vendor: str, share: Share, notes: list[Note]) -> Binding | None:
    env, lists = _inside(theirs, share, notes)
    if not env:
        return None
    floating = share._replace(pinned=False)
    listing = [name for name in (_GNU_ORDER if vendor == "gnu" else _KMP_ORDER) if name in env]
    unbound = env.get("OMP_PROC_BIND", "").lower() == "false"
    if unbound and (vendor == "gnu" or listing[:1] in ([], ["OMP_PLACES"])):
        if listing:
            notes.append(Note("conflict", f"OMP_PROC_BIND=false wins over {', '.join(listing)}", True))
        return Binding(floating._replace(loader_cpus=share.cpus), env, (), "not pinned: your OMP_PROC_BIND")
    if not listing:
        if not share.pinned:
            text = "OMP_PROC_BIND pins the threads to the first CPUs, where other jobs may be; name them with --cpus"
            notes.append(Note("conflict", text, True))
            return Binding(floating, env, (), "your OMP_PROC_BIND")
        places = write_places("OMP_PLACES", [(cpu,) for cpu in share.compute_cpus])
        return Binding(share, {**env, "OMP_PLACES": places}, (), "your OMP_PROC_BIND, over one place for each core")
    winner = listing[0]
    losers = [
        *listing[1:],
        *(["OMP_PROC_BIND"] if "OMP_PROC_BIND" in env and vendor != "gnu" and winner != "OMP_PLACES" else []),
    ]
    if losers:
        notes.append(Note("conflict", f"in {NAMES[vendor]}, {winner} wins over {', '.join(losers)}", True))
    chosen = lists.get(winner, [])
    if 0 < len(chosen) < share.threads:
        text = f"{winner} has {len(chosen)} places for {share.threads} threads, so threads share CPUs"
        notes.append(Note("oversubscribed", text, True))
    compute = tuple(dict.fromkeys(place[0] for place in chosen[: share.threads]))
    if len(compute) < share.threads:
        return Binding(floating._replace(loader_cpus=share.cpus), env, (), f"your {winner}")
    loader = tuple(sorted(set(share.loader_cpus) - set(compute))) or share.cpus
    return Binding(share._replace(compute_cpus=compute, loader_cpus=loader, pinned=True), env, (), f"your {winner}")


def plan_spin(situation: Situation, spin: int | str, vendor: str, notes: list[Note]) -> dict[str, str]:
    own = "GOMP_SPINCOUNT" if vendor == "gnu" else "KMP_BLOCKTIME"
    theirs = [name for name in SPIN_VARIABLES if users_value(situation, name)]
    for name in theirs:
        if name not in (own, "OMP_WAIT_POLICY"):
            notes.append(Note("inert", f"{name} has no effect: torch loads {NAMES[vendor]} here", True))
        elif spin != "auto":
            notes.append(Note("conflict", f"--spin wins over {name}", True))
    if spin == "forever":
        return {own: "infinite"}
    if isinstance(spin, int):
        return {own: str(spin * _SPINS_PER_MILLISECOND if vendor == "gnu" else spin)}
    return {} if vendor == "gnu" or {own, "OMP_WAIT_POLICY"} & {*theirs} else {own: _KMP_BLOCKTIME}


def spin_adapts(situation: Situation, spin: int | str, vendor: str) -> bool:
    """Whether the hook may stop the spinning while others want the CPUs. The other runtimes yield by themselves."""
    chosen = spin != "auto" or any(users_value(situation, name) for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"))
    return vendor == "gnu" and not chosen
