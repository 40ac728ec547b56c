"""Under Flux each run submits its own jobspec again, to start once it has ended."""

from __future__ import annotations

import json
import shlex

from cpulaunch.errors import UserError
from cpulaunch.schedulers import commands
from cpulaunch.schedulers.base import RESTART_COUNT, Handover, Scheduler, checked_name, given
from cpulaunch.schedulers.request import Request

_UNLIMITED = 2**31 - 1


class Flux(Scheduler):
    title = "Flux"
    prefix = "# flux:"
    submit_command = ("flux", "batch")
    job_id_pattern = r"^(\S+)$"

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
