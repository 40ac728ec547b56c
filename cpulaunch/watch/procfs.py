"""What psutil does not tell: each thread's queueing, faults and mask, and where pages lie.

Whatever has just ended reads as nothing.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 100
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4096


class Thread(NamedTuple):
    tid: int
    name: str
    state: str
    cpu: int
    mask: frozenset[int]
    run: float
    queued: float
    user: float
    system: float
    minor_faults: int
    rss_bytes: int


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def available() -> bool:
    return bool(read("/proc/self/stat")) and hasattr(os, "sched_getaffinity")


def split_stat(text: str) -> tuple[str, list[str]]:
    """The name, which may hold spaces and brackets, and the fields from the state on."""
    head, _, tail = text.rpartition(")")
    return head.partition("(")[2], tail.split()


def threads(pid: int) -> list[Thread]:
    """The process's threads, the main one first."""
    try:
        tids = sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda tid: (tid != pid, tid))
    except OSError:
        return []
    return [thread for tid in tids if (thread := _thread(pid, tid))]


def _thread(pid: int, tid: int) -> Thread | None:
    folder = f"/proc/{pid}/task/{tid}"
    name, fields = split_stat(read(f"{folder}/stat"))
    if len(fields) < 37 or fields[0] in "ZX":
        return None
    try:
        mask = frozenset(os.sched_getaffinity(tid))
    except OSError:
        return None
    user, system = int(fields[11]) / _TICKS, int(fields[12]) / _TICKS
    scheduler = [int(number) / 1e9 for number in read(f"{folder}/schedstat").split()]
    # Kernels built without scheduler statistics give no file, or zeros.
    run, queued = scheduler[:2] if any(scheduler) else (user + system, 0.0)
    faults, rss_pages, cpu = int(fields[7]), int(fields[21]), int(fields[36])
    return Thread(tid, name, fields[0], cpu, mask, run, queued, user, system, faults, rss_pages * PAGE_BYTES)


def environ(pid: int) -> dict[str, str]:
    """The variables that the process started with; none for another user's process."""
    import psutil

    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return {}


def disk_read_bytes(pid: int) -> int:
    """What the main thread read from storage. The process's own file would add its ended children."""
    match = re.search(r"^read_bytes: (\d+)", read(f"/proc/{pid}/task/{pid}/io"), re.MULTILINE)
    return int(match[1]) if match else 0


def private_bytes_by_node(numa_maps: str) -> dict[int, int]:
    """Where a process's own memory lies. Files and libraries are left out: no flag moves them."""
    by_node: Counter[int] = Counter()
    for line in numa_maps.splitlines():
        if " anon=" in line and " file=" not in line:
            size = re.search(r" kernelpagesize_kB=(\d+)", line)
            page_bytes = int(size[1]) * 1024 if size else PAGE_BYTES
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                by_node[int(node)] += int(pages) * page_bytes
    return dict(by_node)


def process_of(tid: int) -> int:
    """htop lists threads too, and their ids look like any other."""
    match = re.search(r"^Tgid:\s*(\d+)", read(f"/proc/{tid}/status"), re.MULTILINE)
    return int(match[1]) if match else tid


def sleeps_in(pid: int) -> str:
    """The kernel function in which the main thread sleeps. Empty if it runs, or the kernel hides it."""
    place = read(f"/proc/{pid}/wchan")
    return "" if place == "0" else place
