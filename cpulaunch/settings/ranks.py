"""Settings for several processes on one node."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.cpulist import MAX_ID
from cpulaunch.settings.option import choice, duration, id_list, number, option, switch, text

MAX_RANKS = 4096
_split = choice("socket", "numa", "l3", "core", otherwise=number(1, MAX_RANKS))


@dataclass(frozen=True)
class Ranks:
    ddp: str | int | None = option(
        None,
        _split,
        "One DDP rank per socket (the default), numa, l3 or core, or N ranks.",
        "[PER|N]",
        bare="socket",
    )
    instances: str | int | None = option(None, _split, "Independent copies, split as for --ddp.", "PER|N")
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
