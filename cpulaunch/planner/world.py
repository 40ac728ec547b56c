"""The variables that torchrun gives each rank."""

from __future__ import annotations

from typing import NamedTuple

from cpulaunch.settings import Settings


class World(NamedTuple):
    """Where this node's ranks stand among all."""

    master_addr: str
    master_port: int
    size: int
    first_rank: int = 0
    node_rank: int = 0
    nodes: int = 1
    restart_count: int = 0
    run_id: str = "none"


def rank_variables(world: World, local_rank: int, local_size: int, settings: Settings) -> dict[str, str]:
    rank = world.first_rank + local_rank
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": world.size,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": world.node_rank,
        "GROUP_WORLD_SIZE": world.nodes,
        "ROLE_NAME": settings.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world.size,
        "MASTER_ADDR": world.master_addr,
        "MASTER_PORT": world.master_port,
        "TORCHELASTIC_RUN_ID": world.run_id,
        "TORCHELASTIC_RESTART_COUNT": world.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": settings.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2",
    }
    return {name: str(value) for name, value in values.items()}
