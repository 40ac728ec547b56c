"""Flux. It binds what it starts, so the affinity mask is the grant. Each run submits its own jobspec again."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterator, Mapping

from cpulaunch.errors import UserError
from cpulaunch.model import BatchJob, Host, OuterRank
from cpulaunch.process import commands
from cpulaunch.schedulers.base import (
    RESTART_COUNT,
    VARIABLE,
    AgentCommand,
    Handover,
    Scheduler,
    Start,
    checked_name,
    given,
)
from cpulaunch.schedulers.hosts import count_in, expand, whole_number
from cpulaunch.schedulers.launchers import with_variables
from cpulaunch.schedulers.request import Request

_UNLIMITED = 2**31 - 1


class Flux(Scheduler):
    title = "Flux"
    prefix = "# flux:"
    submit_command = ("flux", "batch")
    job_id_pattern = r"^(\S+)$"
    node_variables = ("FLUX_URI",)

    @classmethod
    def in_job(cls, environ: Mapping[str, str], named: bool) -> bool:
        return bool(environ.get("FLUX_URI"))

    @classmethod
    def allocation(cls, environ: Mapping[str, str]) -> BatchJob | None:
        if environ.get("FLUX_JOB_ID"):  # a task of `flux run`
            return BatchJob("flux", environ["FLUX_JOB_ID"], (), None)
        # A batch script is the first program of a Flux instance of its own, and has no variables but FLUX_URI.
        job_id = _attribute("jobid", environ)
        if not job_id and _attribute("security.owner", environ) != str(os.getuid()):
            return None  # the whole cluster's instance, seen from a login node
        names = _attribute("hostlist", environ)
        hosts = dict.fromkeys(expand(names, "flux getattr hostlist")) if names else {}
        return BatchJob("flux", job_id, tuple(Host(name, None) for name in hosts), None)

    @classmethod
    def is_nested(cls, job: BatchJob, environ: Mapping[str, str]) -> bool:
        return "FLUX_JOB_ID" in environ or cls.has_this_host(job, environ)

    @classmethod
    def task_rank(cls, environ: Mapping[str, str]) -> OuterRank | None:
        """Flux does not tell a node's task count. By default it deals tasks evenly, first nodes first."""
        if not all(environ.get(name) for name in ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")):
            return None
        rank = whole_number(environ["FLUX_TASK_RANK"], "FLUX_TASK_RANK", 0)
        local_rank = whole_number(environ["FLUX_TASK_LOCAL_ID"], "FLUX_TASK_LOCAL_ID", 0)
        size = whole_number(environ["FLUX_JOB_SIZE"], "FLUX_JOB_SIZE")
        nodes = count_in(environ, "FLUX_JOB_NNODES") or 1
        each, fuller_nodes = divmod(size, nodes)
        on_fuller_node = rank < fuller_nodes * (each + 1)
        node = rank // (each + 1) if on_fuller_node else (rank - fuller_nodes) // max(each, 1)
        outer = OuterRank("flux", rank, size, local_rank, max(each + on_fuller_node, local_rank + 1))
        return with_variables(outer, environ.get("FLUX_JOB_ID", ""), node, nodes)

    @classmethod
    def remote_starts(
        cls, hosts: Mapping[int, Host], agent: AgentCommand, environ: Mapping[str, str]
    ) -> Iterator[Start]:
        """Flux numbers tasks in the order of its host list, which is the order of the node ranks."""
        count, names = len(hosts), ",".join(host.name for host in hosts.values())
        options = [f"--nodes={count}", f"--ntasks={count}", "--exclusive", f"--requires=host:{names}"]
        options += ["-o", "exit-timeout=none"]
        nodes = {f"FLUX_TASK_RANK={task}": rank for task, rank in enumerate(hosts)}
        argv = ["flux", "run", *options, *agent("FLUX_TASK_RANK", VARIABLE)]
        yield Start(argv, nodes, VARIABLE, environ)

    @classmethod
    def directives(cls, request: Request) -> list[str | None]:
        if request.megabytes is not None:
            raise UserError("--mem: Flux does not schedule memory; leave it out")
        name = checked_name(request.name, r"(?!.*\{\{)[^']+", "leave out ' and {{")
        cores = request.cpus_per_node
        return [
            shlex.quote(f"--job-name={name}"),
            f"--nodes={request.nodes}",
            "--exclusive" if cores is None else f"--nslots={request.nodes} --cores-per-slot={cores}",
            given("--time-limit={}s", request.walltime),
            given("--queue={}", request.queue),
            given("--setattr=system.bank={}", request.account),
            # Flux warns only where asked. This stands in for our timer where `flux job timeleft` fails.
            f"--signal=USR1@{request.margin}s" if request.requeue and request.walltime else None,
        ]

    def time_left(self) -> float | None:
        answer = commands.ask(["flux", "job", "timeleft"], self.environ).strip()
        return int(answer) if answer.isdecimal() and int(answer) < _UNLIMITED else None

    def requeue(self, restart_count: int) -> Handover:
        # A batch script has a Flux instance of its own, which is a job of its parent. A task has none.
        own_id = self.environ.get("FLUX_JOB_ID")
        flux = ["flux", "job"] if own_id else ["flux", "--parent", "job"]
        own_id = own_id or commands.run(["flux", "getattr", "jobid"], self.environ).strip()
        original = commands.run([*flux, "info", "--original", own_id, "jobspec"], self.environ)
        try:
            jobspec = json.loads(original)
            system = jobspec["attributes"]["system"]
            system["dependencies"] = [{"scheme": "afterany", "value": own_id}]
            system.setdefault("environment", {})[RESTART_COUNT] = str(restart_count)
        except (ValueError, LookupError, TypeError):
            raise commands.CommandFailed("flux job info gave no jobspec") from None
        changed = json.dumps(jobspec).encode()
        answer = commands.run([*flux, "submit"], self.environ, stdin=changed, timeout=commands.SUBMIT_SECONDS)
        return Handover(answer.strip())


def _attribute(name: str, environ: Mapping[str, str]) -> str:
    return commands.ask(["flux", "getattr", name], environ)
