"""A script with DataLoaders of many kinds. It prints who loaded what. It has no __main__ guard on purpose."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

multiprocessing.set_start_method(sys.argv[1])


class Numbers(Dataset):
    def __init__(self):
        self.offset = 0
        self.unpicklable = lambda index: index + self.offset

    def __len__(self):
        return 12

    def __getitem__(self, index):
        worker = get_worker_info()
        return {
            "value": self.unpicklable(index),
            "pid": os.getpid(),
            "workers": worker.num_workers if worker else 0,
        }


class Stream(IterableDataset):
    """Not sharded, so each worker yields all of it."""

    def __iter__(self):
        return iter(range(4))


records = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
records.write(bytes(range(12)))


class OneHandle(Numbers):
    def __getitem__(self, index):
        records.seek(index)
        time.sleep(0.005)  # for another worker to seek meanwhile
        return {**super().__getitem__(index), "value": records.read(1)[0]}


class Connected(Numbers):
    def __init__(self):
        super().__init__()
        self.client = {"pool": [socket.socketpair()]}


def epoch(loader):
    batches = list(loader)
    return {key: [int(item) for batch in batches for item in batch[key]] for key in batches[0]}


def load_in_a_daemon(queue):
    queue.put(epoch(DataLoader(Numbers(), 2)))


data = Numbers()
loader = DataLoader(Subset(data, range(12)), 2)
seen = {"first": epoch(loader), "second": epoch(loader), "prefetch": loader.prefetch_factor}
data.offset = 100
seen["changed"] = epoch(loader)
seen["pairs"] = [[int(a["value"][0]), int(b["value"][0])] for a, b in zip(loader, loader)]
seen["file"], seen["connected"] = epoch(DataLoader(OneHandle(), 2)), epoch(DataLoader(Connected(), 2))
shuffled = DataLoader(Numbers(), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
seen["orders"] = [epoch(shuffled)["value"] for _ in range(2)]
seen["stream"] = [int(item) for item in DataLoader(Stream(), None)]
fork = multiprocessing.get_context("fork")
options = {"num_workers": 2, "multiprocessing_context": fork}
seen["own"] = epoch(DataLoader(Numbers(), 2, **options, timeout=300, persistent_workers=True, prefetch_factor=3))
seen["initialised"] = epoch(DataLoader(Numbers(), 2, **options, worker_init_fn=lambda _: None))
seen["stream_is_persistent"] = DataLoader(Stream(), **options).persistent_workers
results = fork.SimpleQueue()
daemon = fork.Process(target=load_in_a_daemon, args=[results], daemon=True)
daemon.start()
daemon.join()
seen["daemon"] = None if results.empty() else results.get()
print(json.dumps(seen))
