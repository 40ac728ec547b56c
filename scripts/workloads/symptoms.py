"""Small training jobs that each have one thing wrong, for `cpulaunch --watch` to name.

    cpulaunch --watch scripts/workloads/symptoms.py SYMPTOM [--seconds S]

They know nothing of the launcher. Costs are fixed in CPU time and sleeps, so a faster or busier
machine shows the same symptom. Prints READY after the first step, and RESULT at the end.
"""

import argparse
import os
import tempfile
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

BLOCK = 1 << 16
BLOCKS = 256


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Samples(Dataset):
    """Each sample costs `cpu` seconds of decoding and `latency(index)` seconds on the storage."""

    def __init__(self, cpu=0.0, latency=None, length=10_000_000):
        self.cpu, self.latency, self.length = cpu, latency, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        burn(self.cpu)
        if self.latency:
            time.sleep(self.latency(index))
        return index


class Evicted(Samples):
    """Reads a file that leaves the page cache after 80 batches. The sleep is a file server's latency."""

    def __init__(self):
        super().__init__(latency=lambda index: 0.1 if index >= 80 else 0)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.write(os.urandom(BLOCK * BLOCKS))
        self.file.flush()
        os.fsync(self.file.fileno())

    def __getitem__(self, index):
        if index >= 80:
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.pread(self.file.fileno(), BLOCK, index % BLOCKS * BLOCK)
        return super().__getitem__(index)


class Model:
    """A linear model trained by hand, with products large enough for every thread."""

    def __init__(self):
        self.weights = torch.zeros(384, 384, requires_grad=True)
        self.inputs = torch.randn(384, 384)
        self.loss = 1.0

    def train(self, seconds=0.01):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            loss = (self.inputs @ self.weights - self.inputs).square().mean()
            loss.backward()
            self.loss = loss.item()
            with torch.no_grad():
                self.weights -= 0.2 * self.weights.grad
                self.weights.grad.zero_()


def loop(step, samples=None, workers=0, **options):
    loader = DataLoader(samples or Samples(), num_workers=workers, **options)
    while True:
        for _ in loader:
            step()
            yield


def healthy(model):
    """Two workers that keep up with ease."""
    return loop(lambda: model.train(0.02), Samples(cpu=0.001), 2)


def starved(model):
    """Every 2nd batch is slow: two workers decode for longer than the model trains."""
    return loop(lambda: model.train(0.002), Samples(cpu=0.05), 2)


def slow_storage(model):
    """Every 4th batch is slow: four workers wait on a file server."""
    return loop(model.train, Samples(cpu=0.001, latency=lambda index: 0.15 + index // 4 * 7 % 11 / 200), 4)


def page_cache(model):
    """Fast for 80 batches, then slow."""
    return loop(model.train, Evicted(), 1)


def stalls(model):
    """Now and then a step takes seconds."""
    return loop(model.train, Samples(latency=lambda index: 1.6 if index % 60 == 40 else 0), 2)


def restarts(model):
    """Short epochs, each with new workers that are slow to start."""
    return loop(model.train, Samples(length=6), 2, worker_init_fn=lambda worker: time.sleep(0.3))


def idle_workers(model):
    """Eight workers, and most look dead."""
    return loop(lambda: model.train(0.02), Samples(cpu=0.001), 8)


def many_workers(model):
    """Three times as many busy workers as CPUs."""
    return loop(lambda: model.train(0.002), Samples(cpu=0.03), 3 * len(job_cpus()))


def many_threads(model):
    """Four times as many compute threads as CPUs."""
    torch.set_num_threads(4 * len(job_cpus()))
    return loop(model.train)


def inherited_mask(model):
    """Run with plain python and OMP_PROC_BIND=true: the workers inherit the main thread's one CPU."""
    return loop(model.train, Samples(cpu=0.01), 2)


def second_pool(model):
    """Run with plain python and OMP_PROC_BIND=true: a later pool inherits the main thread's one CPU."""

    def work():
        import hashlib

        data = bytes(1 << 22)
        while True:
            hashlib.sha256(data)  # without the GIL

    model.train()
    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    return loop(model.train)


def in_step(model, extra):
    """Ranks that meet after each step. Rank 1 does `extra()` besides."""
    dist.init_process_group("gloo")

    def step():
        model.train()
        if dist.get_rank() == 1:
            extra()
        dist.all_reduce(model.weights.detach()[0])

    return loop(step)


def straggler(model):
    """Run with --ddp 2: rank 1 has five times the work."""
    return in_step(model, lambda: model.train(0.04))


def sleepy_rank(model):
    """Run with --ddp 2: rank 1 writes its log to a slow file server."""
    return in_step(model, lambda: time.sleep(0.1))


def even_ranks(model):
    """Run with --ddp 2: nothing is wrong."""
    return in_step(model, lambda: None)


def page_faults(model):
    """Run with --allocator system: each step maps, touches and unmaps a large tensor."""
    return loop(lambda: torch.ones(1 << 24).add_(1))


def remote_memory(model):
    """Run with --sockets 0 --memory none on two NUMA nodes: data is first touched from afar."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, set(range(os.cpu_count())) - job_cpus())
    table = torch.frombuffer(bytearray(b"\1") * (512 << 20), dtype=torch.uint8)
    os.sched_setaffinity(0, own)
    return loop(lambda: (model.train(), table[0]))


def script_threads(model):
    """The script lowers the thread count."""
    torch.set_num_threads(1)
    return loop(model.train)


def compute(model):
    """Only compute. Too few threads with OMP_NUM_THREADS=1; throttled with more threads than a quota."""
    return loop(model.train)


def serial(model):
    """The time goes to Python."""
    return loop(lambda: burn(0.01))


def train_mlp(width, dtype):
    net = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)).to(dtype)
    optimizer, inputs = torch.optim.Adam(net.parameters()), torch.randn(64, width, dtype=dtype)
    while True:
        optimizer.zero_grad()
        net(inputs).square().mean().backward()
        optimizer.step()
        yield


def tiny(model):
    """A model too small for a second thread."""
    return train_mlp(32, torch.float32)


def bfloat16(model):
    """16-bit weights. ONEDNN_MAX_CPU_ISA=AVX2 takes the instructions for them from a processor that has them."""
    return train_mlp(384, torch.bfloat16)


def job_cpus():
    return set().union(*(os.sched_getaffinity(int(tid)) for tid in os.listdir("/proc/self/task")))


SYMPTOMS = {
    symptom.__name__.replace("_", "-"): symptom
    for symptom in (
        *(healthy, starved, slow_storage, page_cache, stalls, restarts, idle_workers, many_workers),
        *(many_threads, inherited_mask, second_pool, straggler, even_ranks, page_faults, remote_memory),
        *(sleepy_rank, script_threads, compute, serial, tiny, bfloat16),
    )
}


def main():
    listing = "\n".join(f"  {name:16}{symptom.__doc__}" for name, symptom in SYMPTOMS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("symptom", choices=SYMPTOMS, metavar="SYMPTOM")
    parser.add_argument("--seconds", type=float, default=10, help="train for at least this long")
    parser.add_argument("--steps", type=int, default=20, help="and for at least this many steps")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")

    model = Model()
    steps = SYMPTOMS[args.symptom](model)
    next(steps)
    print("READY", flush=True)
    start = time.perf_counter()
    for count, _ in enumerate(steps, 1):
        if count % 50 == 0:
            print(f"step {count}  loss {model.loss:.4f}", flush=True)
        elapsed = time.perf_counter() - start
        done = torch.tensor(int(elapsed >= args.seconds and count >= args.steps))
        if dist.is_initialized():
            dist.broadcast(done, 0)
        if done:
            break
    print(f"RESULT samples_per_s={count / elapsed:.2f} threads={torch.get_num_threads()}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
