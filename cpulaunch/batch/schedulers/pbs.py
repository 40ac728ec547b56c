"""Torque and OpenPBS let only operators rerun a job, so each run submits the next one."""

from __future__ import annotations

import contextlib
import os
import re
import time
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import psutil

from cpulaunch.formatting import clock
from cpulaunch.probe.programs import which
from cpulaunch.schedulers import commands
from cpulaunch.schedulers.base import (
    RESTART_COUNT,
    Handover,
    Scheduler,
    checked_name,
    clock_seconds,
    given,
)
from cpulaunch.schedulers.request import Request

_COPIED_ATTRIBUTES = {"Job_Name": "-N", "Account_Name": "-A", "Join_Path": "-j"}


def parse_attributes(text: str) -> dict[str, str]:
    """From `qstat -f`, which folds long values onto lines that start with a tab."""
    unfolded = text.replace("\r\n", "\n").replace("\n\t", "")
    return dict(re.findall(r"^ +([\w.]+) = (.*)$", unfolded, re.MULTILINE))


class _Pbs(Scheduler):
    prefix = "#PBS"
    submit_command = ("qsub",)
    job_id_pattern = r"^(\d+\S*)\s*$"
    requeue_lines = ('export CPULAUNCH_JOB_SCRIPT="${BASH_SOURCE[0]}"',)
    name_rule: ClassVar[tuple[str, str]]

    @classmethod
    def _common_directives(cls, request: Request, *resources: str | None) -> list[str | None]:
        return [
            f"-N {checked_name(request.name, *cls.name_rule)}",
            "-S /bin/bash",
            "-j oe",
            *resources,
            given("-l walltime={}", request.walltime and clock(request.walltime)),
            given("-q {}", request.queue),
            given("-A {}", request.account),
        ]

    def _attributes(self) -> dict[str, str]:
        return parse_attributes(commands.ask(["qstat", "-f", self.id], self.environ))

    @cached_property
    def _submitted(self) -> dict[str, str]:
        """Kept from the start, so that a busy server at the end costs nothing."""
        return self._attributes()

    def time_left(self) -> float | None:
        attributes = self._attributes()
        limit = clock_seconds(attributes.get("Resource_List.walltime") or self.environ.get("PBS_WALLTIME", ""))
        if limit is None:
            return None
        # The server's figure lags by a minute or two. The node file was written as the job began.
        used = clock_seconds(attributes.get("resources_used.walltime", "")) or 0
        with contextlib.suppress(OSError):
            used = max(used, time.time() - os.path.getmtime(self.environ.get("PBS_NODEFILE", "")))
        return limit - used

    @cached_property
    def _script(self) -> bytes | None:
        home = os.path.dirname(os.path.dirname(self.environ.get("PBS_NODEFILE", "")))
        paths = [self.job_script, os.path.join(home, "mom_priv", "jobs", f"{self.id}.SC")]
        with contextlib.suppress(psutil.Error):
            for parent in psutil.Process().parents():
                paths += [word for word in parent.cmdline() if word.endswith(".SC")]
        for path in filter(None, paths):
            with contextlib.suppress(OSError):
                return Path(path).read_bytes()
        return None

    def obstacle(self) -> str | None:
        if "[" in self.id:
            return "one task of an array cannot be chained; submit each as a job of its own"
        if self._script is None:
            return "its script was not found; name it with --job-script FILE"
        if not which("qsub", self.environ):
            return "qsub is not on PATH on this node; add its folder in the job script"
        if not self._submitted and not self.job_script:
            return "qstat does not tell what it asked for; use #PBS lines, and add --job-script FILE"
        return None

    def _is_requested(self, resource: str, resources: dict[str, str]) -> bool:
        """Whether to ask for it again. The server derives some, and refuses them beside their source."""
        return resource not in ("nodect", "neednodes")

    def _options(self) -> list[str]:
        """What was on qsub's command line is not in the script."""
        submitted = self._submitted
        prefix = "Resource_List."
        resources = {key[len(prefix) :]: value for key, value in submitted.items() if key.startswith(prefix)}
        options = []
        for name, value in resources.items():
            options += ["-l", f"{name}={value}"] if self._is_requested(name, resources) else []
        for key, flag in _COPIED_ATTRIBUTES.items():
            options += [flag, submitted[key]] if key in submitted else []
        # The queue that it runs in may take jobs only from the routing queue that it was sent to.
        queue = self.environ.get("PBS_O_QUEUE") or submitted.get("queue")
        listed = re.findall(r"(?:^|,)([A-Za-z_]\w*)=", submitted.get("Variable_List", ""))
        names = {name for name in listed if name in self.environ and not name.startswith("PBS_")}
        # Names alone: qsub takes the values from its environment, so that none needs quoting.
        return [*options, *(["-q", queue] if queue else []), "-v", ",".join(sorted({*names, RESTART_COUNT}))]

    def requeue(self, restart_count: int) -> Handover:
        self._submitted = self._submitted or self._attributes()
        obstacle = self.obstacle()
        if obstacle or self._script is None:
            raise commands.CommandFailed(obstacle)
        environ = {**self.environ, RESTART_COUNT: str(restart_count)}
        options = [*self._options(), "-W", f"depend=afterany:{self.id}"]
        return Handover(self.submit(self._script, environ, *options, cwd=self.environ.get("PBS_O_WORKDIR")))


class Torque(_Pbs):
    title = "Torque"
    name_rule = (r"[A-Za-z][\w.+=@%:-]{0,235}", "start with a letter, and use letters, digits and _.+=@%:-")

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        return cls._common_directives(
            request,
            f"-l nodes={request.nodes}" + (given(":ppn={}", request.cpus_per_node) or ""),
            None if request.cpus_per_node else "-n",
            given("-l mem={}", request.memory("gb", "mb")),
        )

    def _options(self) -> list[str]:
        exclusive = self._submitted.get("node_exclusive") == "True"
        return [*super()._options(), *(["-n"] if exclusive else [])]


class OpenPbs(_Pbs):
    title = "OpenPBS"
    name_rule = (r"\w[\w.+-]{0,235}", "use letters, digits and _.+-")

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        chunk = [
            str(request.nodes),
            given("ncpus={}", request.cpus_per_node),
            given("mem={}", request.memory("gb", "mb")),
        ]
        return cls._common_directives(
            request,
            "-l select=" + ":".join(filter(None, chunk)),
            "-l place=scatter" + ("" if request.cpus_per_node else ":excl"),
        )

    def _is_requested(self, resource: str, resources: dict[str, str]) -> bool:
        if "nodes" in resources:  # the old syntax, from which it made select and place
            return resource not in ("nodect", "select", "place", "ncpus", "mpiprocs")
        in_chunks = re.findall(r"(\w+)=", resources.get("select", ""))
        return resource not in ("nodect", "ncpus", "mem", "vmem", "mpiprocs", *in_chunks)
