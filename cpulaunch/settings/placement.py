"""Settings for where one process runs and what it loads."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.cpulist import MAX_ID
from cpulaunch.errors import shown
from cpulaunch.settings.option import assignment, choice, id_list, number, option, switch, text

AFFINITY_PRESETS = ("auto", "none", "compact", "scatter", "explicit")


def _raw_affinity(value: str) -> str:
    value = value.strip()
    keyword = value.lower() in ("cores", "threads", "sockets", "close", "spread", "balanced", "disabled")
    if not (keyword or value[:1].isdigit() or any(mark in value for mark in "{,=(")):
        raise ValueError(f"{shown(value)}; use a raw value of OMP_PLACES, GOMP_CPU_AFFINITY or KMP_AFFINITY")
    return value


@dataclass(frozen=True)
class Placement:
    sockets: tuple[int, ...] | None = option(None, id_list, "Use only these sockets.", "LIST")
    numa_nodes: tuple[int, ...] | None = option(None, id_list, "Use only the CPUs of these NUMA nodes.", "LIST")
    cpus: tuple[int, ...] | None = option(None, id_list, "Use only these CPUs, like 0-13,28-41.", "LIST")
    threads: int | None = option(
        None, number(1, MAX_ID), "Compute threads per rank. Default: one per physical core.", "N"
    )
    smt: bool = option(False, switch, "Compute on hyperthread siblings too.")
    efficiency_cores: bool | None = option(
        None, switch, "Compute on efficiency cores too. Default: where they are over two thirds of all."
    )
    loader_cores: int = option(0, number(0, MAX_ID), "Cores of each rank kept for DataLoader workers.", "N")
    memory: str = option(
        "auto",
        choice("auto", "local", "bind", "strict", "interleave", "none"),
        "NUMA policy: auto, local (may spill), bind (strict), interleave or none.",
        "POLICY",
    )
    numactl: bool = option(True, switch, "Bind through numactl where it works, else by system calls.")
    omp: str = option(
        "auto", choice("auto", "gnu", "intel", "llvm"), "OpenMP runtime: auto, gnu, intel or llvm.", "NAME"
    )
    affinity: str = option(
        "auto",
        choice(*AFFINITY_PRESETS, otherwise=_raw_affinity),
        "Thread pinning: auto, none, compact, scatter, explicit, or a raw value.",
        "PRESET",
    )
    spin: int | str = option(
        "auto",
        choice("auto", "forever", otherwise=number(0, 60_000)),
        "How long an idle compute thread spins: auto, milliseconds or forever.",
        "MS",
    )
    allocator: str = option(
        "auto",
        choice("auto", "jemalloc", "tcmalloc", "mimalloc", "glibc", "system"),
        "auto, jemalloc, tcmalloc, mimalloc, glibc (built in, tuned) or system (unchanged).",
        "NAME",
    )
    huge_pages: bool = option(True, switch, "Let the allocator ask for transparent huge pages.")


@dataclass(frozen=True)
class General:
    python: str | None = option(None, text, "The Python that runs the script. Default: the active one.", "PATH")
    env: tuple[tuple[str, str], ...] = option(
        (),
        assignment,
        "Set a variable for the script. May be repeated.",
        "NAME=VALUE",
        repeats=True,
        render="=".join,
    )
    profile: str | None = option(None, text, "The profile to use, or none. Default: cpulaunch.toml.", "PATH")
    quiet: bool = option(False, switch, "Print nothing but errors.")
