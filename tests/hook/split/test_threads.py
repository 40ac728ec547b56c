import os
import threading

import torch

from cpulaunch._hook.split.threads import Threads
from tests.running import needs_two_cpus


@needs_two_cpus
def test_a_shard_is_on_its_cpus_from_the_start_and_keeps_its_thread(monkeypatch):
    """A thread's heap lies on the node where the thread first allocates, and a new thread may get another's heap."""
    own, count, born, serve = os.sched_getaffinity(0), torch.get_num_threads(), {}, Threads._serve
    cpus = sorted(own)[:2]

    def noting(self, index, jobs):
        born[index] = os.sched_getaffinity(0)
        serve(self, index, jobs)

    monkeypatch.setattr(Threads, "_serve", noting)
    threads = Threads([([cpu], 1) for cpu in cpus])
    first = threads.run(lambda _: threading.get_native_id(), 2)
    assert born == {0: {cpus[0]}, 1: {cpus[1]}} and os.sched_getaffinity(0) == own
    try:
        torch.set_num_threads(count + 1)
        assert threads.run(lambda _: threading.get_native_id(), 2) == first
    finally:
        torch.set_num_threads(count)
