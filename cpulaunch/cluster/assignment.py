"""What the head sends to each agent, and how the agent makes its own Job of it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from cpulaunch.cluster.messages import Meeting
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.model import Target
from cpulaunch.schedulers.registry import present
from cpulaunch.settings import Settings

# These describe a node or a login, so each node keeps its own.
_NODE_VARIABLES = (
    *("HOSTNAME", "HOST", "DISPLAY", "KRB5CCNAME", "XDG_RUNTIME_DIR"),
    *("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
)
# Schedulers make these per node. The head's value stays wherever it exists.
_TEMPORARY_FOLDERS = ("TMPDIR", "TMP", "TEMP")


@dataclass(frozen=True)
class Assignment:
    """Settings, not a plan: each node plans for its own sockets."""

    settings: Settings
    target: Target | None
    environ: Mapping[str, str]
    extra_env: Mapping[str, str]
    directory: str
    umask: int
    meeting: Meeting

    def take_up(self, own_environ: Mapping[str, str]) -> Job:
        try:
            os.chdir(self.directory)
        except OSError as error:
            raise UserError(
                f"cannot enter {self.directory!r}: {error.strerror}; start from a folder that all nodes have"
            ) from None
        os.umask(self.umask)
        return prepare(self.settings, self.target, self._environ_here(own_environ)).with_env(self.extra_env)

    def _environ_here(self, own: Mapping[str, str]) -> dict[str, str]:
        absent = {name for name in _TEMPORARY_FOLDERS if not os.path.isdir(self.environ.get(name, ""))}
        local = absent.union(_NODE_VARIABLES, *(scheduler.node_variables for scheduler in present(self.environ)))
        return {
            **{name: value for name, value in self.environ.items() if name not in local},
            **{name: value for name, value in own.items() if name in local},
        }
