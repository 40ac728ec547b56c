"""Runs inside the guest of two_sockets.py: launches ranks, and prints what the kernel says of them."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

DATA_BYTES = 16 << 20
NUMACTL_LOG = Path("/tmp/numactl.log")
LAUNCH = [sys.executable, "-m", "cpulaunch"]


def start_compute_threads() -> int:
    """With the OpenMP runtime that torch uses; torch itself takes minutes to import when emulated."""
    runtime = ctypes.CDLL("libgomp.so.1")
    runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
    return runtime.omp_get_max_threads()


def touch_from_afar(rank: int) -> mmap.mmap:
    """Pages first written on the other socket land there, unless a memory policy brings them home."""
    data = mmap.mmap(-1, DATA_BYTES, flags=mmap.MAP_PRIVATE)
    data.madvise(mmap.MADV_DONTFORK)  # keeps it from merging with its neighbours in numa_maps
    home = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {0 if rank else 7})
    for offset in range(0, DATA_BYTES, mmap.PAGESIZE):
        data[offset] = 1
    os.sched_setaffinity(0, home)
    return data


def pages_by_node(lines: list[str]) -> Counter[str]:
    pages: Counter[str] = Counter()
    for node, count in re.findall(r" N(\d+)=(\d+)", "\n".join(lines)):
        pages[node] += int(count)
    return pages


def report_rank(folder: str) -> None:
    rank = int(os.environ["RANK"])
    threads = start_compute_threads()
    masks = [sorted(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")]
    child = subprocess.run(["/busybox", "cat", "/proc/self/status"], capture_output=True, text=True).stdout
    child_mask = int(re.findall(r"Cpus_allowed:\s*(\w+)", child)[0], 16)
    data = touch_from_afar(rank)
    start = f"{ctypes.addressof(ctypes.c_char.from_buffer(data)):x} "
    lines = Path(f"/proc/{os.getpid()}/numa_maps").read_text().splitlines()
    [data_line] = [line for line in lines if line.startswith(start)]
    report = {
        "rank": rank,
        "world": int(os.environ["WORLD_SIZE"]),
        "threads": threads,
        "masks": masks,
        "child_mask": [cpu for cpu in range(8) if child_mask >> cpu & 1],
        "policy": data_line[len(start) :].partition(" anon=")[0],
        "data_pages": pages_by_node([data_line]),
        "private_pages": pages_by_node([line for line in lines if "file=" not in line]),
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(report))


def collect(folder: str, status: int, **more: object) -> dict[str, object]:
    ranks = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    return {"status": status, "ranks": ranks, **more}


def launched(folder: str) -> dict[str, object]:
    os.mkdir(folder)
    command = [*LAUNCH, "--ddp", "socket", __file__, "--rank", folder]
    status = subprocess.run(command, stdout=sys.stderr).returncode
    return collect(folder, status, through_numactl=NUMACTL_LOG.read_text().count(f"--rank {folder}"))


def log_numactl() -> str:
    """Puts a wrapper first on PATH that notes each call. Gives the real one."""
    real, wrapper = str(shutil.which("numactl")), Path("/tmp/bin/numactl")
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/busybox sh\necho "$@" >> {NUMACTL_LOG}\nexec {real} "$@"\n')
    wrapper.chmod(0o755)
    NUMACTL_LOG.touch()
    os.environ["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"
    return real


def control(folder: str) -> dict[str, object]:
    os.mkdir(folder)
    command = [sys.executable, __file__, "--rank", folder]
    ranks = [subprocess.Popen(command, env={**os.environ, "RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
    return collect(folder, max(abs(rank.wait()) for rank in ranks))


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--rank"]:
        report_rank(arguments[1])
        return
    numactl = log_numactl()
    runs = {"control": control("control"), "with numactl": launched("numactl")}
    shutil.rmtree("/tmp/bin")
    subprocess.run(["/busybox", "mount", "--bind", "/dev/null", numactl], check=True)
    runs["without numactl"] = launched("direct")
    print(json.dumps(runs))


if __name__ == "__main__":
    main(sys.argv[1:])
