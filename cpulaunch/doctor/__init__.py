"""Checks the machine and the environment before a long job."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from cpulaunch.doctor import checks, fast, placement
from cpulaunch.doctor.checks import FAIL, INFO, OK, WARN, Check
from cpulaunch.launch.job import Job
from cpulaunch.libraries import LIBRARIES
from cpulaunch.probe.hardware import read_load
from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import read_runtime

SCHEMA = 1
_LOAD_SECONDS = 0.5


def examine(job: Job) -> list[Check]:
    on_linux = job.situation.machine.system == "linux"
    load = read_load(job.situation.machine, _LOAD_SECONDS) if on_linux else {}  # first, while we add none
    with ThreadPoolExecutor() as pool:
        processor = pool.submit(checks.processor, job.situation)
        runtime = pool.submit(read_runtime, Root(), job.python, job.environ, LIBRARIES)
        build, placed = _launch_checks(job)
    situation = job.situation._replace(runtime=runtime.result())
    results = [processor.result(), *build, *checks.variables(job)]
    if not on_linux:
        return [*results, Check("system", INFO, "allocators, NUMA and limits are checked on Linux only"), *placed]
    return [
        *results,
        fast.native_library(),
        *(fast.self_check(job) if placed else ()),
        *checks.allocators(situation.runtime, job.plan.allocator),
        checks.numactl(situation),
        checks.huge_pages(situation),
        checks.governor(situation, Root()),
        checks.quota(situation, sum(rank.share.threads for rank in job.plan.ranks)),
        checks.shared_memory(),
        checks.temp_dir(situation),
        checks.open_files(),
        checks.other_load(situation, load),
        *placed,
    ]


def _launch_checks(job: Job) -> tuple[list[Check], list[Check]]:
    """What the launch tells of torch's build, and of placement."""
    try:
        seen = placement.launch(job)
    except placement.LaunchFailed as failure:
        if "No module named 'torch'" in str(failure):
            fix = "activate your environment, name its Python with --python, or `pip install torch`"
            return [Check("torch", FAIL, f"not installed for {job.python}", fix)], []
        fix = "see the whole error with `cpulaunch python -c 'import torch'`"
        return [], [Check("placement", FAIL, f"the launch failed: {failure}", fix)]
    placed = [placement.placement(rank.rank, rank.share, saw) for rank, saw in zip(job.plan.ranks, seen)]
    build = checks.torch_build(seen[0], job.situation, job.plan.notes)
    return [build, checks.openmp(seen[0], job), checks.hook(seen[0]["hook"], job)], placed


def exit_status(results: list[Check], strict: bool) -> int:
    return int(any(check.status == FAIL or (strict and check.status == WARN) for check in results))


def checks_as_json(results: list[Check]) -> dict[str, object]:
    statuses = {check.status for check in results}
    worst = next((status for status in (FAIL, WARN) if status in statuses), OK)
    return {"schema": SCHEMA, "status": worst, "checks": [check._asdict() for check in results]}
