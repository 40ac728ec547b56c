"""Times torch.distributed.all_reduce against gloo's own, in turns within one job.

cpulaunch --ddp 2 --shm-allreduce all_reduce.py [--seconds S] [KIB…]
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist


def mean_seconds(reduce, repeats):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        reduce()
    return (time.perf_counter() - began) / repeats


def race(kibibytes, seconds):
    tensor, repeats = torch.zeros(kibibytes * 256), max(2, min(50, 65536 // kibibytes))
    # The group's own method always goes through gloo.
    ways = (lambda: dist.group.WORLD.allreduce([tensor]).wait(), lambda: dist.all_reduce(tensor))
    turns, end, more = [], time.monotonic() + seconds, torch.ones(1)
    while more:
        turns.append([mean_seconds(way, repeats) for way in ways])
        dist.broadcast(more.fill_(time.monotonic() < end), 0)
    return [statistics.median(times) for times in zip(*turns)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[64, 1024, 32768])
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    for size in args.sizes:
        gloo, ours = race(size, args.seconds)
        if dist.get_rank() == 0:
            print(f"| {size:,} KiB | {gloo * 1e6:,.0f} µs | {ours * 1e6:,.0f} µs | {gloo / ours:.1f}× |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
