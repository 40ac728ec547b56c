#!/usr/bin/env python3
"""Kills a rank, a worker or the launcher at a random moment, and checks the status and what is left.

    python scripts/faults.py [--count 200] [--seed 0] [--torch | --shm-allreduce]

With --torch the ranks really train over gloo, with DataLoader workers. With --shm-allreduce they do little but sum
gradients in shared memory. One is then stopped for a while first, and the others must sleep meanwhile.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

# Like a DataLoader, a rank fails with status 1 when its worker dies.
SCRIPT = """
import os, sys, time
if os.fork() == 0:
    time.sleep(600)
os.wait()
sys.exit(1)
"""
SUMMING = """
import itertools, os, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000))
for step in itertools.count():
    model(torch.ones(1, 1000)).sum().backward()
    if step == 3 and "/dev/shm" in open("/proc/self/maps").read():
        print("summing in", os.getpid(), flush=True)
"""
VICTIMS = ("rank", "worker", "launcher", "supervisor")
PATIENCE = 90


def members(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FAULT_MARK") == mark:
                found.append(process)
    return found


def find_victim(launcher, kind, mark, chance):
    """Waits until a process of that kind exists."""
    deadline = time.monotonic() + PATIENCE
    while kind != "launcher" and time.monotonic() < deadline:
        with contextlib.suppress(psutil.Error):
            supervisors = launcher.children()
            scripts = [process for process in members(mark) if "CPULAUNCH_EXPORTS" in process.environ()]
            pythons = [process for process in scripts if "python" in process.name()]
            workers = [process for process in pythons if process.parent() in pythons]
            ranks = [process for process in pythons if process not in workers]
            if found := {"supervisor": supervisors, "rank": ranks, "worker": workers}[kind]:
                return chance.choice(found)
        time.sleep(0.005)
    return launcher


def spins_for_a_stopped_rank(log, size, chance):
    deadline = time.monotonic() + PATIENCE
    while len(pids := re.findall(rb"summing in (\d+)", Path(log.name).read_bytes())) < size:
        if time.monotonic() > deadline:
            return "the ranks never shared memory"
        time.sleep(0.1)
    stopped, *others = (psutil.Process(int(pid)) for pid in chance.sample(pids, size))
    stopped.suspend()
    time.sleep(0.3)
    busiest = max(rank.cpu_percent(0.5) for rank in others)
    stopped.resume()
    return f"a rank used {busiest}% of a CPU while another was stopped" if busiest > 10 else None


def one_fault(seed, target, longest_delay, shared=False):
    """None, or what went wrong."""
    chance, mark = random.Random(seed), f"{os.getpid()}-{seed}"
    kind = chance.choice([kind for kind in VICTIMS if not (shared and kind == "worker")])
    number = signal.SIGKILL if kind in ("supervisor", "worker") else chance.choice([signal.SIGKILL, signal.SIGTERM])
    wrapper = chance.choice([[], ["bash", "-c", '"$@"; exit $?', "bash", sys.executable]])
    size, files = chance.randint(2, 3), set(Path("/dev/shm").glob("*"))
    command = [sys.executable, "-m", "cpulaunch", "--ddp", str(size), *["--shm-allreduce"] * shared, *wrapper, *target]
    with tempfile.NamedTemporaryFile() as log:
        launcher = subprocess.Popen(command, env={**os.environ, "FAULT_MARK": mark}, stdout=log, stderr=log)
        problem = shared and spins_for_a_stopped_rank(log, size, chance)
        time.sleep(chance.uniform(0, longest_delay))
        find_victim(psutil.Process(launcher.pid), kind, mark, chance).send_signal(number)
        try:
            code = launcher.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            code = None
        deadline = time.monotonic() + 10
        while (left := members(mark)) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in left:
            process.kill()
        status = 128 - code if code and code < 0 else code
        if left or status != (1 if kind == "worker" else 128 + number):
            log.seek(0)
            tail = log.read().decode(errors="replace")[-600:]
            return f"seed {seed}: {number.name} to a {kind} gave status {status} and left {len(left)}\n{tail}"
    if shared and (new_files := set(Path("/dev/shm").glob("*")) - files):
        problem = f"it left {', '.join(map(str, new_files))}"
    return f"seed {seed}: {problem}" if problem else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--shm-allreduce", action="store_true")
    args = parser.parse_args()
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(SUMMING if args.shm_allreduce else SCRIPT)
        training = [str(Path(__file__).parent / "workloads/train.py"), "loader", "--seconds", "600"]
        for seed in range(args.seed, args.seed + args.count):
            if problem := one_fault(
                seed, *((training, 10) if args.torch else ([str(script)], 0.4, args.shm_allreduce))
            ):
                wrong += 1
                print(problem, flush=True)
    print(f"{args.count} faults, {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
