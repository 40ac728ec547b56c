"""Starts a job on this node."""

from __future__ import annotations

import os

from cpulaunch.errors import UserError
from cpulaunch.launch.become import become
from cpulaunch.launch.job import Job


def start(job: Job) -> int:
    """One process is an exec, and never returns."""
    settings, rank = job.settings, job.plan.ranks[0]
    supervised = job.plan.mode == "ddp" or len(job.plan.ranks) > 1 or settings.max_restarts or settings.log_dir
    if not supervised:
        become(rank.argv, job.environment(rank), rank, settings.quiet)
    if os.name == "nt":
        raise UserError("ranks, restarts and --log-dir need Linux or macOS; run one process, or use WSL")
    from cpulaunch.launch.ranks import run_on_one_node

    return run_on_one_node(job)
