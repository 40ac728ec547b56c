"""Training that outlives the walltime, on one rank or many, and ends with the same weights either way.

cpulaunch batch --walltime 24h --requeue 20 --submit --ddp examples/resumable.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn

import cpulaunch


def batch_for(step, rank):
    """It depends on the step alone, so a resumed run sees what an uninterrupted one would."""
    generator = torch.Generator().manual_seed(step * 10_000 + rank)
    inputs = torch.randn(64, 32, generator=generator)
    return inputs, inputs[:, :4].sin()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--checkpoint", default="checkpoint.pt")
    parser.add_argument("--pause", type=float, default=0, help="seconds to rest per step, to stand for real work")
    args = parser.parse_args()

    rank, distributed = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) > 1
    if distributed:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    step = 0
    if os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    first_step = step

    network = nn.parallel.DistributedDataParallel(model) if distributed else model
    while step < args.steps and not cpulaunch.should_stop():
        inputs, targets = batch_for(step, rank)
        optimizer.zero_grad()
        nn.functional.mse_loss(network(inputs), targets).backward()
        optimizer.step()
        step += 1
        time.sleep(args.pause)

    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, args.checkpoint)
        restarts = os.environ.get("CPULAUNCH_RESTART_COUNT", 0)
        print(f"run {restarts}: steps {first_step} to {step} of {args.steps}")
        if step >= args.steps:
            cpulaunch.done()
    if distributed:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
