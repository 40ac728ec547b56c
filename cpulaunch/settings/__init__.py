"""What the user asked for. Settings are saved and sent to other nodes; Plans never are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from cpulaunch.cpulist import MAX_ID
from cpulaunch.formatting import clock
from cpulaunch.settings.accelerations import Accelerations
from cpulaunch.settings.option import (
    MAX_NODES,
    Option,
    address,
    assignment,
    choice,
    duration,
    endpoint,
    id_list,
    lowercase,
    margin_seconds,
    network_timeout,
    node_range,
    number,
    option,
    period,
    raw_affinity,
    render_range,
    rendezvous_text,
    report_path,
    signal_name,
    switch,
    text,
    walltime,
)

AFFINITY_PRESETS = ("auto", "none", "compact", "scatter", "explicit")
# Those with which torchrun, too, is told where a node stands.
NODE_SETTINGS = (
    *("nnodes", "node_rank", "master_addr", "master_port", "local_addr"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
)
MAX_RANKS = 4096
_per_domain = choice("socket", "numa", "l3", "core", otherwise=number(1, MAX_RANKS))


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
        choice(*AFFINITY_PRESETS, otherwise=raw_affinity),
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
        "auto (keeps freed tensors), jemalloc, tcmalloc, mimalloc, glibc (tuned) or system (unchanged).",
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


@dataclass(frozen=True)
class Ranks:
    ddp: str | int | None = option(
        None,
        _per_domain,
        "One DDP rank per socket (the default), numa, l3 or core, or N ranks.",
        "[PER|N]",
        bare="socket",
    )
    instances: str | int | None = option(None, _per_domain, "Independent copies, split as for --ddp.", "PER|N")
    cores_per_rank: int | None = option(
        None, number(1, MAX_ID), "Cores of each rank. Without a count: as many instances as fit.", "N"
    )
    only_rank: int | None = option(None, number(0, MAX_RANKS), "Start only this one of the instances.", "N")
    allow_solo_ranks: bool = option(False, switch, "Let ranks train without a torch process group (Horovod, mpi4py).")
    grace: float = option(30.0, duration, "Time between TERM and KILL. Default: 30s.", "TIME")
    max_restarts: int = option(0, number(0, 1_000_000), "Restart all ranks after a failure, N times.", "N")
    log_dir: str | None = option(None, text, "Also write each rank's output to files here.", "DIR")
    tag: bool = option(True, switch, "Put the rank in front of each line.")
    show_ranks: tuple[int, ...] | None = option(None, id_list, "Print only these local ranks' output.", "LIST")
    role: str = option("default", text, "The value of ROLE_NAME.", "NAME")


@dataclass(frozen=True)
class Nodes:
    nnodes: tuple[int, int] | None = option(
        None, node_range, "Number of nodes, or MIN:MAX for an elastic job.", "N", render=render_range
    )
    node_rank: int | None = option(None, number(0, MAX_NODES), "This node's number, from 0.", "N")
    master_addr: str | None = option(None, address, "Address of the first node.", "HOST")
    master_port: int | None = option(None, number(0, 65535), "Port on the first node.", "PORT")
    rdzv_backend: str | None = option(None, text, "torch's rendezvous: static or c10d.", "NAME")
    rdzv_endpoint: str | None = option(None, endpoint, "Where the nodes meet.", "HOST:PORT")
    rdzv_id: str | None = option(None, text, "A name that the nodes of one job share.", "ID")
    rdzv_conf: str | None = option(None, rendezvous_text, "Options of the rendezvous backend.", "KEY=VALUE,...")
    local_addr: str | None = option(
        None, address, "This node's address. Default: the one that reaches the master.", "HOST"
    )
    hostfile: str | None = option(None, text, "Start the job on these hosts over ssh.", "FILE")
    ssh: str = option("ssh", text, "The ssh command for --hostfile, with its options.", "COMMAND")
    join_timeout: float = option(600.0, network_timeout, "Wait for all nodes this long. Default: 10m.", "TIME")
    node_timeout: float = option(60.0, network_timeout, "A node silent for this long is lost. Default: 60s.", "TIME")
    scheduler: str = option("auto", lowercase, "Whose batch job this is, or none to ignore it.", "NAME")
    whole_node: bool = option(False, switch, "Use every core of a node, past the scheduler's slot count.")

    @property
    def spans_nodes(self) -> bool:
        """Whether these settings ask for several nodes."""
        return bool(self.hostfile or self.node_rank or (self.nnodes and self.nnodes[1] > 1))


@dataclass(frozen=True)
class Watching:
    watch: bool = option(False, switch, "Show what the job does with its cores, and end with a verdict.")
    report: str | None = option(None, report_path, "Write what was watched to a .json or .html file.", "FILE")
    watch_interval: float = option(1.0, period, "Time between samples of the job. Default: 1s.", "TIME")
    watch_log_every: float = option(60.0, period, "Time between lines without a terminal. Default: 1m.", "TIME")
    force_threads: bool = option(False, switch, "Ignore torch.set_num_threads in the script.")


@dataclass(frozen=True)
class Walltime:
    requeue: int | None = option(None, number(0, 10_000), "Requeue at the walltime, up to N times.", "N")
    margin: int | None = option(
        None,
        margin_seconds,
        "Warn this long before the walltime. Default: 5m, or a fifth of a short job.",
        "TIME",
        render=clock,
    )
    warn_signal: str = option("USR1", signal_name, "The warning: USR1, USR2, TERM, INT or HUP.", "SIGNAL")
    walltime: int | None = option(
        None, walltime, "The time limit from now, where the scheduler does not tell it.", "TIME", render=clock
    )
    job_script: str | None = option(None, text, "The script to submit again on Torque and OpenPBS.", "FILE")


AREAS = (Placement, Ranks, Nodes, Accelerations, Watching, Walltime, General)


@dataclass(frozen=True)
class Settings(General, Walltime, Watching, Accelerations, Nodes, Ranks, Placement):
    @property
    def starts_instances(self) -> bool:
        return self.ddp is None and (self.instances is not None or self.cores_per_rank is not None)

    @property
    def starts_ranks(self) -> bool:
        """As in torchrun, a flag such as --nnodes alone starts one rank."""
        implied = self.role != "default" or any(getattr(self, name) is not None for name in NODE_SETTINGS)
        return self.ddp is not None or (implied and not self.starts_instances)

    def changed(self) -> dict[str, Any]:
        """The values that differ from the defaults, by field name."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value != OPTIONS[name].default}

    def flags(self) -> list[str]:
        """The command-line flags that give these settings."""
        return to_flags(self.changed())


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"]._replace(name=field.name) for field in fields(Settings)
}


def to_flags(values: Mapping[str, Any]) -> list[str]:
    return [flag for name, value in values.items() if value is not None for flag in OPTIONS[name].flags(value)]


def from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """The values of the CPULAUNCH_* variables. An empty one counts as unset."""
    return {
        name: option.read(environ[option.variable], option.variable)
        for name, option in OPTIONS.items()
        if environ.get(option.variable, "").strip()
    }
