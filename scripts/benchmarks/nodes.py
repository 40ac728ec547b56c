"""How long `cpulaunch plan --ddp` takes, as a whole command, inside a job of 1,000 nodes."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.harness import Options

NODES, SLOTS = 1000, 56


def job_variables(options: Options) -> dict[str, dict[str, str]]:
    names = [f"n{number:04}" for number in range(NODES)]
    slots, table = options.folder / "pbs_nodefile", options.folder / "pe_hostfile"
    slots.write_text("".join(f"{name}\n" * SLOTS for name in names))
    table.write_text("".join(f"{name} {SLOTS} all.q@{name} UNDEFINED\n" for name in names))
    return {
        "Slurm": {
            "SLURM_JOB_ID": "1",
            "SLURM_JOB_NODELIST": f"n[0000-{NODES - 1:04}]",
            "SLURM_JOB_CPUS_PER_NODE": f"{SLOTS}(x{NODES})",
            "SLURMD_NODENAME": names[0],
        },
        "Torque": {"PBS_JOBID": "1.server", "PBS_NUM_PPN": str(SLOTS), "PBS_NODEFILE": str(slots)},
        "LSF": {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": " ".join(f"{name} {SLOTS}" for name in names)},
        "Grid Engine": {"JOB_ID": "1", "PE_HOSTFILE": str(table)},
    }


def seconds_to_plan(variables: dict[str, str], *flags: str) -> float:
    command = [sys.executable, "-m", "cpulaunch", "plan", "--ddp=2", *flags]
    start = time.perf_counter()
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, check=True)
    seconds = time.perf_counter() - start
    if flags and json.loads(done.stdout)["world_size"] != 2 * NODES:
        raise SystemExit("the plan does not cover all nodes")
    return seconds


def run(options: Options) -> None:
    print(f"\nMedian seconds to plan {NODES:,} nodes\n\n| | plan | plan --json |\n|---|---|---|")
    for scheduler, variables in job_variables(options).items():
        table, as_json = (
            statistics.median(seconds_to_plan(variables, *flags) for _ in range(options.rounds))
            for flags in ((), ("--json",))
        )
        print(f"| {scheduler} | {table:.2f} | {as_json:.2f} |", flush=True)
