"""doctor's checks of the native library, and of each family of --fast against torch's own operators."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from cpulaunch._hook.core import library
from cpulaunch._hook.fast.families import families_for
from cpulaunch.doctor.checks import FAIL, OK, WARN, Check
from cpulaunch.launch.hooks import hook_variables
from cpulaunch.launch.job import Job

_CHECK = """import json, sys
from _cpulaunch_hook.fast import native, self_check
native.load()
print(json.dumps(self_check.verdicts(sys.argv[1:], afresh=True)))"""


def native_library() -> Check:
    if os.path.exists(os.path.join(library.FOLDER, library.kernels_file("baseline"))):
        return Check("library", OK, f"built, in {library.FOLDER}")
    text = "cpulaunch was installed without gcc, so it has no tensor allocator and no operators for --fast"
    return Check("library", WARN, text, f"with gcc 8 or newer on PATH: {sys.executable} -m cpulaunch.build_kernels")


def self_check(job: Job) -> list[Check]:
    """Runs it anew, under the job's Python. Later launches go by this answer."""
    config = job.plan.ranks[0].hooks.get("fast")
    families = families_for(config["use"]) if isinstance(config, dict) else []
    if not families or native_library().status != OK:
        return []
    environ = {**job.environ, **dict(job.settings.env)}
    command, environ = [job.python, "-c", _CHECK, *families], {**environ, **hook_variables({}, environ)}
    done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        return [Check("fast", FAIL, f"jobs run with torch's own operators: {cause}")]
    verdicts: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    passed = ", ".join(name for name in families if not verdicts[name]).replace("_", "-")
    fix = "jobs run without it; a newer cpulaunch may know this torch"
    failed = [Check("fast", FAIL, f"{name.replace('_', '-')}: {why}", fix) for name, why in verdicts.items() if why]
    return [Check("fast", OK, f"agree with torch's own: {passed}")] * bool(passed) + failed
