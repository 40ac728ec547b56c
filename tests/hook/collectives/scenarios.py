"""Each scenario runs in ranks forked from this process, so that torch is imported once.

    cpulaunch --shm-allreduce --threads 1 scenarios.py [NAME…]

Prints each one's exit statuses as JSON. A scenario's stderr goes to NAME.err.
"""

import contextlib
import copy
import ctypes
import gc
import json
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DDP would import it, in every rank
import torch.distributed as dist
from _cpulaunch_hook.collectives import all_reduce as collectives
from _cpulaunch_hook.collectives import shared_group
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

SCENARIOS = {}


def ranks(*sizes):
    def register(function):
        SCENARIOS.update({f"{function.__name__}_{size}": (function, size, None) for size in sizes})

    return register


def calls(group=None):
    """That went into shared memory."""
    return collectives._groups[group or dist.group.WORLD].calls


def assert_same_bits(tensor, group=None):
    theirs = tensor.clone()
    dist.broadcast(theirs, dist.get_global_rank(group, 0) if group else 0, group)
    assert torch.equal(theirs, tensor)


def data(rank, length, dtype=torch.float32):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)).to(dtype)


@ranks(2, 3)
def sums(rank, size):
    kinds = {torch.float32: 1e-5, torch.float64: 1e-13, torch.bfloat16: 0.04, torch.float16: 0.005}
    lengths = (256, 257, 1000, 262144, 262145, 600_001)
    for dtype, tolerance in kinds.items():
        for length in lengths:
            tensor = data(rank, length, dtype)
            assert dist.all_reduce(tensor) is None
            exact = sum(data(other, length, dtype).double() for other in range(size))
            torch.testing.assert_close(tensor.double(), exact, atol=tolerance, rtol=tolerance)
            assert_same_bits(tensor)
    assert calls() == len(kinds) * len(lengths)
    for step in range(300):  # without gloo's pauses between them
        tensor = torch.full((20, 15 + step % 3), float(step + rank))
        dist.all_reduce(tensor)
        assert tensor.unique().tolist() == [size * step + sum(range(size))]


@ranks(64)
def many_ranks(rank, size):
    for length in (300, 280_000):
        tensor = torch.arange(float(length)) % 1000 + rank
        dist.all_reduce(tensor)
        assert torch.equal(tensor, torch.arange(float(length)) % 1000 * size + sum(range(size)))
    assert calls() == 2


@ranks(2)
def other_calls(rank, size):
    ones = torch.ones(40, 40)
    dist.all_reduce(ones, async_op=True).wait()
    dist.all_reduce(ones, dist.ReduceOp.MAX)
    dist.all_reduce(ones.t())
    dist.all_reduce(whole := ones.long())
    with torch.inference_mode():
        dist.all_reduce(made_inside := ones.clone())
        dist.all_reduce(ones)
    assert (calls(), whole.unique().item(), made_inside.unique().item(), ones.unique().item()) == (1, 8, 8, 8)
    saved = torch.zeros(40, 40, requires_grad=True).exp()
    dist.all_reduce(tensor=saved.detach(), op=dist.ReduceOp.SUM, group=dist.group.WORLD)
    saved.sum().backward()  # as with gloo, the change is not seen
    assert calls() == 2
    with pytest.raises(TypeError):
        dist.all_reduce([ones])
    traced = torch.compile(lambda x: (dist.all_reduce(x), x + 1)[1], backend="eager", fullgraph=True)
    assert traced(torch.ones(300)).unique().item() == 3


@ranks(3)
def out_of_step(rank, size):
    for step in range(3):
        tensor = torch.ones(1000)
        if work := dist.all_reduce(tensor, async_op=rank == step == 1):
            work.wait()
        assert tensor.unique().item() == 3


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(10, 8, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(8, 700), nn.Tanh(), nn.Linear(700, 500), nn.Tanh(), nn.Linear(500, 8))
        self.sometimes = nn.Linear(8, 8)

    def forward(self, ids, skip=False):
        x = self.body(self.table(ids))
        return (x if skip else self.sometimes(x)).square().mean()


def train(model, rank, steps=3, skip=False, accumulate=False):
    for step in range(steps):
        ids = (torch.arange(4) * (rank + 1) + step) % 10
        if accumulate:
            with model.no_sync():
                model(9 - ids).backward()
        model(ids, skip and (rank + step) % 2 == 0).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-0.1)
        model.zero_grad()


def assert_like_gloo(loop, group=None, dtype=torch.float32, shared=True, sparse=False, **options):
    """Against the same training in a group without shared memory. Between two ranks, to the bit."""
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    plain = dist.new_group(members, use_local_synchronization=True) if group else dist.new_group()
    del collectives._groups[plain]
    weights, before = [], calls(group)
    for each in (group, plain):
        torch.manual_seed(0)
        model = DistributedDataParallel(Net(sparse).to(dtype), process_group=each, bucket_cap_mb=0.01, **options)
        loop(model)
        weights.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    assert (calls(group) > before) == shared
    torch.testing.assert_close(*weights, **({"atol": 0, "rtol": 0} if len(members) == 2 else {}))
    assert_same_bits(weights[0], group)


@ranks(2, 3)
def training(rank, size):
    assert_like_gloo(lambda model: train(model, rank))
    assert_like_gloo(lambda model: train(model, rank, accumulate=True), gradient_as_bucket_view=True)
    assert_like_gloo(lambda model: train(model, rank, skip=True), find_unused_parameters=True)
    assert_like_gloo(lambda model: train(model, rank), static_graph=True)
    for by_all in (True, False):

        def uneven(model, by_all=by_all):
            with model.join(divide_by_initial_world_size=by_all):
                train(model, rank, steps=2 * rank)

        assert_like_gloo(uneven)


@ranks(2)
def bf16_and_copies(rank, size):
    assert_like_gloo(lambda model: train(model, rank), dtype=torch.bfloat16)
    assert_like_gloo(torch.autocast("cpu", cache_enabled=False)(lambda model: train(model, rank)))
    twin, before = copy.deepcopy(DistributedDataParallel(Net())), calls()
    train(twin, rank)
    assert calls() > before


@ranks(4)
def subgroups(rank, size):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    assert_like_gloo(lambda model: train(model, rank), pairs[rank % 2])
    dist.barrier()
    dist.destroy_process_group()
    del pairs
    gc.collect()
    assert "/dev/shm" not in Path("/proc/self/maps").read_text()


@ranks(2)
def scripts_hook(rank, size):
    def halved(late):
        def loop(model):
            train(model, rank, steps=late)
            model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
            with pytest.raises(RuntimeError, match="only be called once"):
                model.register_comm_hook(None, default_hooks.allreduce_hook)
            train(model, rank)

        return loop

    def builtin(model):
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        train(model, rank)

    assert_like_gloo(halved(0), shared=False)
    assert_like_gloo(halved(2))
    assert_like_gloo(builtin, shared=False)
    assert_like_gloo(lambda model: train(model, rank), shared=False, sparse=True)


def by_gloo(rank, size):
    assert not collectives._groups
    model = DistributedDataParallel(Net())
    train(model, rank)
    assert_same_bits(model.module.sometimes.bias.detach())


def small_shm(rank):
    libc = ctypes.CDLL(None)
    new_mounts, new_users, private = 0x20000, 0x10000000 * bool(os.geteuid()), 0x44000
    assert libc.unshare(new_mounts | new_users) == 0
    assert libc.mount(None, b"/", None, private, None) == 0
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=1m") == 0


def other_host(rank):
    shared_group._host = lambda: 1 + rank // 2


def without_the_flag(rank):
    if rank:
        c10d = dist.distributed_c10d
        c10d._new_process_group_helper = c10d._new_process_group_helper.__wrapped__


SCENARIOS.update(small_shm=(by_gloo, 2, small_shm), two_hosts=(by_gloo, 4, other_host))
SCENARIOS.update(one_without=(by_gloo, 2, without_the_flag))


@ranks(2, 5)
def killed(rank, size):
    model = DistributedDataParallel(Net())
    train(model, rank, steps=2)
    dist.barrier()
    if rank == 1:
        if not os.fork():  # a loader's worker outlives its rank for a while
            time.sleep(20)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"Connection closed by peer.*all-reduce"):
        train(model, rank)


@ranks(2)
def stopped(rank, size):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    began = time.process_time()
    with pytest.raises(RuntimeError, match="Timed out waiting 1 s"):
        dist.all_reduce(torch.ones(1000))
    assert time.process_time() - began < 0.25
    os.kill(pids[1], signal.SIGCONT)


@ranks(2)
def interrupted(rank, size):
    """Ctrl-C while a rank waits for the gradients of another, which later comes to the same call."""
    model = DistributedDataParallel(Net())
    train(model, rank, steps=2)
    if rank == 0:
        shared = collectives._groups[dist.group.WORLD]
        shared._has_ended = lambda rank: os.kill(os.getpid(), signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            train(model, rank)
    dist.barrier()
    if rank == 1:
        with pytest.raises(RuntimeError, match="a rank failed during"):
            train(model, rank)
    dist.all_reduce(tensor := torch.ones(1000))
    assert tensor.unique().item() == 2


def run_rank(name, rank):
    function, size, before = SCENARIOS[name]
    os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    if before:
        before(rank)
    store = dist.FileStore(f"{name}.store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    function(rank, size)
    if dist.is_initialized() and not name.startswith(("killed", "stopped")):
        dist.barrier()


def run(name):
    pids = []
    for rank in range(SCENARIOS[name][1]):
        if pid := os.fork():
            pids.append(pid)
            continue
        with contextlib.ExitStack() as ending:
            ending.callback(os._exit, 1)
            ending.push(lambda *error: traceback.print_exception(*error))
            run_rank(name, rank)
            os._exit(0)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


if __name__ == "__main__":
    gc.freeze()
    statuses = {}
    for name in sys.argv[1:] or SCENARIOS:
        began = time.monotonic()
        statuses[name] = run(name)
        print(name, set(statuses[name]), f"{time.monotonic() - began:.1f} s", file=sys.stderr)
    print(json.dumps(statuses))
