"""Tells the processor's model, its instruction sets, and which cores are the slow ones."""

from __future__ import annotations

from cpulaunch.probe.root import Root

_ISA_FLAGS = {
    "avx2": {"avx2"},
    "avx512": {"avx512f"},
    "amx": {"amx_tile", "amx_bf16"},
    "bf16": {"avx512_bf16", "amx_bf16", "bf16", "svebf16"},
    "neon": {"asimd", "neon"},
    "sve": {"sve"},
}
# Favoured cores of one kind differ by a few percent; efficiency cores by a fifth or more.
_SLOW_BELOW = 0.82
_SPEED_FILES = ("cpu_capacity", "acpi_cppc/highest_perf", "cpufreq/cpuinfo_max_freq")


def model_and_isa(root: Root) -> tuple[str, frozenset[str]]:
    # The first entry is enough, and the kernel is slow to produce the rest on a large machine.
    info = root.fields("/proc/cpuinfo", limit=4096)
    flags = set(info.get("flags", info.get("Features", "")).split())
    isa = {name for name, any_of in _ISA_FLAGS.items() if flags & any_of}
    model = info.get("model name") or info.get("cpu") or info.get("Processor") or ""
    if not model and "CPU part" in info:
        model = f"Arm {info.get('CPU implementer', '')} {info['CPU part']}"
    if model.startswith(("POWER7", "POWER8", "POWER9", "POWER1")):
        isa |= {"vsx", "mma"} if model.startswith("POWER1") else {"vsx"}
    return " ".join(model.split()), frozenset(isa)


def efficiency_cpus(root: Root, cores: list[tuple[int, ...]]) -> frozenset[int]:
    atoms = root.ids("/sys/devices/cpu_atom/cpus")
    if atoms and root.ids("/sys/devices/cpu_core/cpus"):
        return atoms | (root.ids("/sys/devices/cpu_lowpower/cpus") or frozenset())
    info = root.fields("/proc/cpuinfo", limit=4096)
    # Server parts have one kind of core, but rank them widely (AMD's preferred cores, Intel's SST).
    if any(family in info.get("model name", "") for family in ("Xeon", "EPYC", "Threadripper")):
        return frozenset()
    for name in _SPEED_FILES:
        if name.startswith("acpi") and info.get("vendor_id") == "AuthenticAMD":
            continue
        speeds = {}
        for core in cores:
            speed = root.number(f"/sys/devices/system/cpu/cpu{core[0]}/{name}")
            if not speed:
                break
            speeds[core] = speed
        else:
            limit = _SLOW_BELOW * max(speeds.values(), default=0)
            if slow := frozenset(cpu for core, speed in speeds.items() if speed < limit for cpu in core):
                return slow
    return frozenset()
