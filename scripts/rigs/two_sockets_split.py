#!/usr/bin/env python3
"""Shows where `cpulaunch --split` puts threads and activations, with real torch in the guest of two_sockets.py.

    python scripts/rigs/two_sockets_split.py [FLAG ...]

The flags go to cpulaunch, like `--allocator tcmalloc`. Emulated, torch takes minutes to import.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import sys
import tempfile
from pathlib import Path

from two_sockets import NOT_INSTALLED, SOCKETS, boot, build_initramfs, find_kernel, missing

ROWS, STEPS = 1 << 16, 4
MOVE_PAGES = 279  # on x86-64
_process = ctypes.CDLL(None)


def nodes_of(address: int, size: int) -> list[int]:
    starts = range(address, address + size, mmap.PAGESIZE)
    pages, nodes = (ctypes.c_void_p * len(starts))(*starts), (ctypes.c_int * len(starts))()
    _process.syscall(MOVE_PAGES, 0, ctypes.c_ulong(len(starts)), pages, None, nodes, 0)
    return list(nodes)


def masks_of_team() -> list[list[int]]:
    masks = []
    note = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: masks.append(sorted(os.sched_getaffinity(0))))
    _process.GOMP_parallel(note, None, 0, 0)
    return masks


def train() -> None:
    """In the guest. Prints a line for each activation, in one write, since shards print at once."""
    import torch
    from torch import nn

    class Probe(nn.Module):
        def forward(self, x):
            with torch._C.DisableTorchFunction():
                nodes = nodes_of(x.data_ptr(), x.nbytes)
            seen = {"rows": len(x), "masks": masks_of_team(), "pages": [nodes.count(0), nodes.count(1)]}
            os.write(1, json.dumps(seen).encode() + b"\n")
            return x

    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4), nn.ReLU()
    model = nn.Sequential(*(part for layer in layers for part in (layer, Probe())))
    x = torch.rand(ROWS, 4)
    for _ in range(STEPS):
        model(x).sum().backward()


def judge(lines: list[dict]) -> bool:
    whole, split = ([line for line in lines if (line["rows"] == ROWS) is wanted] for wanted in (True, False))
    checks = {"control: a whole call's threads span both sockets": bool(whole) and socket_of(whole[0]) is None}
    checks["every shard's threads stay on one socket"] = bool(split) and None not in map(socket_of, split)
    for socket in 0, 1:
        own = [line for line in split if socket_of(line) == socket]
        local = sum(line["pages"][socket] for line in own) / max(sum(sum(line["pages"]) for line in own), 1)
        threads = {len(line["masks"]) for line in own}
        text = f"shard {socket}: {len(own)} activations, {local:.1%} of their pages local, teams of {threads}"
        checks[text] = local >= 0.9 and threads == {2}
    for text, holds in checks.items():
        print("ok  " if holds else "FAIL", text)
    return all(checks.values())


def socket_of(line: dict) -> int | None:
    cpus = {cpu for mask in line["masks"] for cpu in mask}
    return next((socket for socket, own in enumerate(SOCKETS) if cpus <= own), None)


def main(flags: list[str]) -> int:
    kernel = find_kernel()
    if missing() or kernel is None:
        print("install first: apt-get install", *missing(), file=sys.stderr)
        return NOT_INSTALLED
    # Forced, since emulated time says nothing. Spinning would take the host's cores from the threads that work.
    command = [sys.executable, "-m", "cpulaunch", "--split=2", "--spin=0", *flags]
    command += [str(Path(__file__).resolve()), "--in-guest"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        boot(scratch, kernel, build_initramfs(scratch, kernel, command), timeout=3600)
        print((scratch / "console").read_text(errors="replace")[-2000:])
        return int(not judge([json.loads(line) for line in (scratch / "results").read_text().splitlines()]))


if __name__ == "__main__":
    sys.exit(train() if sys.argv[1:] == ["--in-guest"] else main(sys.argv[1:]))
