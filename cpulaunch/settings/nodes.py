"""Settings for a job on several nodes."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.settings.option import number, option, switch, text


@dataclass(frozen=True)
class Nodes:
    master_addr: str | None = option(None, text, "Address of the first node.", "HOST")
    master_port: int | None = option(None, number(0, 65535), "Port on the first node.", "PORT")
    whole_node: bool = option(False, switch, "Use every core of a node, past the scheduler's slot count.")

    @property
    def spans_nodes(self) -> bool:
        """Whether these settings ask for the cluster stage."""
        return False
