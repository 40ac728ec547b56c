"""The script that doctor launches: it computes, starts a DataLoader worker, and records where all ran.

It runs under the user's Python, which need have neither cpulaunch nor threadpoolctl:

    readback.py FOLDER PATH_OF_THREADPOOLCTL
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any


def mask(tid: int = 0) -> list[int]:
    return sorted(os.sched_getaffinity(tid)) if hasattr(os, "sched_getaffinity") else []


def worker_mask(batch: object) -> list[int]:
    return mask()


def thread_masks() -> list[list[int]]:
    """The main thread's first."""
    tids = map(int, os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else ()
    masks = []
    for tid in sorted(tids, key=lambda tid: tid != os.getpid()):
        try:
            masks.append(mask(tid))
        except ProcessLookupError:
            continue
    return masks


def queued_seconds() -> float:
    try:
        with open("/proc/self/schedstat") as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return 0.0


def libraries() -> list[str]:
    """The loaded OpenMP runtimes."""
    pools = runpy.run_path(sys.argv[2])["threadpool_info"]()
    return [pool["filepath"] for pool in pools if pool["user_api"] == "openmp"]


def observe() -> dict[str, Any]:
    import torch

    torch.ones(max(1 << 20, torch.get_num_threads() << 16)).sin().sum()  # enough for every thread
    capability = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", str)
    seen = {
        "index": int(os.environ.get("CPULAUNCH_INSTANCE") or os.environ.get("LOCAL_RANK") or 0),
        "torch": str(torch.__version__),
        "capability": capability(),
        "built_with": {
            "OpenMP": torch.backends.openmp.is_available(),
            "MKL": torch.backends.mkl.is_available(),
            "oneDNN": torch.backends.mkldnn.is_available(),
        },
        "threads": torch.get_num_threads(),
        "masks": thread_masks(),
        "unpinned": "_cpulaunch_hook.defaults.contention" in sys.modules and queued_seconds() > 0.03,
        "hook": "_cpulaunch_hook" in sys.modules,
        "libraries": libraries(),
    }
    try:
        loader = torch.utils.data.DataLoader(range(1), num_workers=1, collate_fn=worker_mask, timeout=60)
        seen["worker_mask"] = next(iter(loader))
    except (OSError, RuntimeError) as error:
        seen["worker_error"] = str(error).strip().splitlines()[-1]
    return seen


if __name__ == "__main__":
    with open(os.path.join(sys.argv[1], f"{os.getpid()}.part"), "w") as file:
        json.dump(observe(), file)
    os.rename(file.name, file.name.replace(".part", ".json"))
