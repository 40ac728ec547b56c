"""A short real launch, and its threads' masks held against the plan."""

from __future__ import annotations

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cpulaunch import cpulist
from cpulaunch.doctor.checks import FAIL, INFO, OK, Check
from cpulaunch.formatting import counted
from cpulaunch.launch.job import Job
from cpulaunch.model import Share
from cpulaunch.settings import OPTIONS, Placement, to_flags

_SCRIPT = Path(__file__).with_name("readback.py")
_THREADPOOLCTL = str(getattr(find_spec("threadpoolctl"), "origin", ""))  # importing it would set a KMP_ variable
_TIMEOUT = 180  # a first import of torch from a network file system takes minutes
_PLACING = {field.name for field in dataclasses.fields(Placement)} | {
    *("ddp", "instances", "cores_per_rank", "only_rank", "whole_node", "scheduler", "env")
}


class LaunchFailed(Exception):
    """Holds the last line that the launch printed."""


def launch(job: Job) -> list[dict[str, Any]]:
    """What each rank on this node saw, in the order of the plan."""
    chosen = {name: value for name, value in job.settings.changed().items() if name in _PLACING}
    if job.plan.mode == "outer":  # the ranks exist already
        chosen.pop("ddp", None)
    flags = to_flags({**chosen, "python": job.python, "profile": "none", "quiet": True, "tag": False})
    flags += ["--nnodes=1"] if job.plan.mode == "ddp" else []
    ours = {option.variable for option in OPTIONS.values()}
    environ = {name: value for name, value in job.environ.items() if name not in ours}
    try:
        with tempfile.TemporaryDirectory(prefix="cpulaunch-doctor-") as folder:
            done = subprocess.run(
                [sys.executable, "-m", "cpulaunch", "run", *flags, str(_SCRIPT), folder, _THREADPOOLCTL],
                env=environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT,
            )
            seen = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    except subprocess.TimeoutExpired:
        raise LaunchFailed(f"it did not end within {_TIMEOUT} s") from None
    except OSError as error:
        raise LaunchFailed(str(error)) from None
    if done.returncode or len(seen) != len(job.plan.ranks):
        lines = done.stderr.strip().splitlines()
        errors = [line for line in lines if "Error" in line]
        raise LaunchFailed((errors or lines or [f"status {done.returncode}"])[-1].strip()[:200])
    return sorted(seen, key=lambda rank: rank["index"])


def placement(rank: int, share: Share, seen: Mapping[str, Any]) -> Check:
    if faults := _faults(share, seen):
        fix = (
            "look for a sitecustomize, a wrapper or a variable that binds or limits threads; "
            "`cpulaunch plan` has the plan"
        )
        return Check("placement", FAIL, f"rank {rank}: {'; '.join(faults)}", fix)
    threads = counted(seen["threads"], "thread")
    if not seen["masks"]:
        return Check("placement", OK, f"rank {rank}: {threads}; this system has no masks to read")
    if _without_pinned_thread(share, seen):
        text = f"rank {rank}: {threads} on {cpulist.render(share.cpus)}, unpinned while other programs use those CPUs"
        return Check("placement", INFO, text)
    where = (
        f"pinned to {cpulist.render(share.compute_cpus)}" if share.pinned else f"free on {cpulist.render(share.cpus)}"
    )
    worker = cpulist.render(seen["worker_mask"])
    return Check("placement", OK, f"rank {rank}: {threads} {where}, a loader worker on {worker}, as planned")


def _without_pinned_thread(share: Share, seen: Mapping[str, Any]) -> list[int]:
    """The first compute CPU is the main thread's, which need not be pinned."""
    pinned = {cpu for mask in seen["masks"][1:] if len(mask) < len(share.cpus) for cpu in mask}
    return [cpu for cpu in share.compute_cpus[1:] if cpu not in pinned] if share.pinned else []


def _faults(share: Share, seen: Mapping[str, Any]) -> list[str]:
    faults = []
    # torch takes its count from MKL, which does not go past the number of cores.
    if seen["threads"] != share.threads and share.threads <= len(share.compute_cpus):
        faults.append(f"torch has {counted(seen['threads'], 'thread')}, not {share.threads}")
    if "worker_error" in seen:
        faults.append(f"a DataLoader worker could not run: {seen['worker_error']}")
    masks = [set(mask) for mask in seen["masks"]]
    if not masks:
        return faults
    if outside := set().union(*masks) - set(share.cpus):
        faults.append(f"threads may run on {cpulist.render(outside)}, outside {cpulist.render(share.cpus)}")
    if (bare := _without_pinned_thread(share, seen)) and not seen["unpinned"]:
        faults.append(f"no thread is pinned to {cpulist.render(bare)}")
    worker = set(seen.get("worker_mask", share.loader_cpus))
    if not worker <= set(share.loader_cpus):
        faults.append(f"a loader worker may run on {cpulist.render(worker)}, not {cpulist.render(share.loader_cpus)}")
    return faults
