"""The values that flow from the probes through the planner to a launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

JSON_SCHEMA = 1
LOOPBACK = "127.0.0.1"


class Core(NamedTuple):
    """A physical core. `cpus` are its hardware threads."""

    cpus: tuple[int, ...]
    socket: int
    node: int
    l3: int
    efficiency: bool = False


class NumaNode(NamedTuple):
    id: int
    cpus: frozenset[int]
    has_memory: bool
    distances: Mapping[int, int]


class Machine(NamedTuple):
    """What exists and is online. Cores are sorted by socket, node and L3."""

    cores: tuple[Core, ...]
    nodes: tuple[NumaNode, ...]
    model: str = ""
    isa: frozenset[str] = frozenset()  # of avx2, avx512, amx, bf16, sve, neon, vsx, mma
    system: str = "linux"  # sys.platform

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core.cpus)

    def cores_within(self, cpus: frozenset[int]) -> list[Core]:
        """The cores that `cpus` touch, each with only those of its threads."""
        kept = ((core, tuple(cpu for cpu in core.cpus if cpu in cpus)) for core in self.cores)
        return [core._replace(cpus=threads) for core, threads in kept if threads]


class MemoryLimit(NamedTuple):
    """A cgroup's limit, and the memory.stat that tells how near it is; no path for a scheduler's limit on RSS."""

    bytes: int
    stat_path: str


class Grant(NamedTuple):
    """What this job may use."""

    cpus: frozenset[int]  # online, in the cpuset and in the affinity mask
    cpuset: frozenset[int]  # the same without the mask
    memory_nodes: frozenset[int]
    cpu_quota: float | None = None
    memory_limits: tuple[MemoryLimit, ...] = ()  # tightest first
    memory_policy: str = "default"  # inherited, as from an outer numactl
    address_space_limited: bool = False  # ulimit -v or -d


class Runtime(NamedTuple):
    """What is installed for the script's Python."""

    openmp: str = "gnu"  # the runtime that torch brings: gnu, intel or llvm
    libraries: Mapping[str, str] = {}  # jemalloc, tcmalloc, mimalloc, intel, llvm, gnu: a path that loads
    broken: Mapping[str, str] = {}  # the same names: a path that exists and does not load
    tensor_allocator: bool = True  # whether the installation has built it
    numactl: str | None = None
    glibc: tuple[int, ...] | None = None
    huge_pages: str = "never"  # the mode of transparent huge pages
    torch_version: str | None = None
    site_dirs: tuple[str, ...] = ()
    network_tmp: str | None = None  # the temp dir, when it is on a network file system or too long
    local_tmp: str | None = None  # its replacement


class Host(NamedTuple):
    name: str
    cpus: int | None  # logical CPUs granted there; None for all that the mask allows


@dataclass(frozen=True)
class BatchJob:
    """The scheduler's allocation that this process runs in."""

    scheduler: str  # slurm, torque, openpbs, lsf, gridengine, flux
    job_id: str
    hosts: tuple[Host, ...]  # this one first
    cpus: int | None  # logical CPUs granted on this host; None for all that the mask allows
    own_variables: frozenset[str] = frozenset()  # set by the scheduler, so not the user's wish
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class OuterRank:
    """Another launcher started this process as one rank of many."""

    launcher: str  # torchrun, openmpi, mpich, srun, flux
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    default_binding: bool = False  # the mask is only the launcher's default, and may widen to the cpuset
    cpus: int | None = None  # logical CPUs granted to this one rank, where the launcher says so
    own_variables: frozenset[str] = frozenset()  # set by that launcher, so not the user's wish
    env: Mapping[str, str] = field(default_factory=dict)  # torchrun's variables that are missing
    hosts: tuple[str, ...] = ()  # of all ranks, where the launcher names them


class RankGroup(NamedTuple):
    """One node's ranks, and where they stand among all."""

    master_addr: str
    master_port: int
    size: int  # of the world
    first_rank: int = 0
    node_rank: int = 0
    nodes: int = 1
    restart_count: int = 0
    run_id: str = "none"

    def variables(
        self, local_rank: int, local_size: int, role: str = "default", max_restarts: int = 0
    ) -> dict[str, str]:
        """What torchrun gives a rank."""
        values = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), self.first_rank + local_rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "GROUP_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_NAME": role,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_RESTART_COUNT": self.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2",
        }
        return {name: str(value) for name, value in values.items()}


class Situation(NamedTuple):
    """All that the planner may know. `environ` is the user's, without our own earlier exports."""

    machine: Machine
    grant: Grant
    runtime: Runtime
    environ: Mapping[str, str]
    batch: BatchJob | None = None
    outer: OuterRank | None = None


class Target(NamedTuple):
    """What to run."""

    kind: str  # script (Python), module, shell (a script without the x bit) or executable
    name: str
    args: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        """As typed after cpulaunch's own flags."""
        return (*(("-m",) if self.kind == "module" else ()), self.name, *self.args)


class Note(NamedTuple):
    code: str
    text: str
    warning: bool = False  # printed on a normal run too, not only by `plan`


class Share(NamedTuple):
    """One rank's part of the node."""

    cpus: tuple[int, ...]
    compute_cpus: tuple[int, ...]  # in thread order when pinned; otherwise where threads may run
    loader_cpus: tuple[int, ...]
    threads: int
    pinned: bool


class Shard(NamedTuple):
    """Under --split, where one part of each batch is computed."""

    cpus: tuple[int, ...]  # none: anywhere on the rank's
    threads: int
    nodes: tuple[int, ...]  # of those CPUs


class MemoryPlan(NamedTuple):
    policy: str  # default (unchanged), preferred, local, bind or interleave
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class RankPlan:
    rank: int
    local_rank: int
    share: Share
    memory: MemoryPlan
    env: Mapping[str, str]
    unset: tuple[str, ...]
    argv: tuple[str, ...]  # with numactl in front where it binds
    hooks: Mapping[str, object]  # feature of cpulaunch._hook -> its config
    host: str | None = None
    shards: tuple[Shard, ...] = ()

    @property
    def command(self) -> tuple[str, ...]:
        """`argv` without our numactl."""
        ours = self.argv[1:] and self.argv[1].startswith("--physcpubind=") and "--" in self.argv[2:4]
        return self.argv[self.argv.index("--") + 1 :] if ours else self.argv

    def to_json(self) -> dict[str, object]:
        return {
            "rank": self.rank,
            "local_rank": self.local_rank,
            "host": self.host,
            "cpus": list(self.share.cpus),
            "compute_cpus": list(self.share.compute_cpus),
            "loader_cpus": list(self.share.loader_cpus),
            "threads": self.share.threads,
            "pinned": self.share.pinned,
            "memory": {"policy": self.memory.policy, "nodes": list(self.memory.nodes)},
            "shards": [{"cpus": list(s.cpus), "threads": s.threads, "nodes": list(s.nodes)} for s in self.shards],
            "env": dict(self.env),
            "unset": list(self.unset),
            "argv": list(self.argv),
        }


@dataclass(frozen=True)
class Plan:
    """Holds changes to the environment, never the whole environment."""

    ranks: tuple[RankPlan, ...]
    world_size: int
    mode: str  # single, ddp, instances or outer (one rank of another launcher)
    openmp: str
    allocator: str
    reasons: Mapping[str, str]  # topic -> why it was chosen so
    notes: tuple[Note, ...]

    def to_json(self) -> dict[str, object]:
        return {
            "schema": JSON_SCHEMA,
            "world_size": self.world_size,
            "mode": self.mode,
            "openmp": self.openmp,
            "allocator": self.allocator,
            "reasons": dict(self.reasons),
            "notes": [{"code": note.code, "text": note.text} for note in self.notes],
            "ranks": [rank.to_json() for rank in self.ranks],
        }
