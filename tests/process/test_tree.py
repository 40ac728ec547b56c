"""Which process of a rank is the one that trains."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from cpulaunch._hook import MARKER
from cpulaunch.process import tree
from tests.running import REPOSITORY, wait_until

# Each level takes the first list of traits, and starts the next. Mapping a file is quicker than importing torch.
LEVEL = """
import json, mmap, multiprocessing, os, signal, subprocess, sys, time
if __name__ == "__main__":
    traits, *rest = sys.argv[1:]
    if "torch" in traits:
        library = mmap.mmap(os.open("libtorch_cpu.so", os.O_RDONLY), 0, prot=mmap.PROT_READ)
    if "hook" in traits:
        marker = mmap.mmap(os.open(os.environ["MARKER"], os.O_RDONLY), 0, prot=mmap.PROT_READ)
    if "model" in traits:
        os.environ["CPULAUNCH_MAIN_PID"] = str(os.getpid())
    if "handler" in traits:
        signal.signal(signal.SIGTERM, print)
    if "launcher" in traits:
        open("/proc/self/comm", "w").write("cpulaunch")
    for method in ("fork", "spawn"):
        if method in traits:
            multiprocessing.get_context(method).Process(target=time.sleep, args=(600,)).start()
    print(os.getpid(), flush=True)
    if rest:
        subprocess.call(["sh", "-c", '"$@"; exit', "sh", sys.executable, __file__, *rest])
    time.sleep(600)
"""


@contextlib.contextmanager
def nested(folder, *levels):
    (folder / "level.py").write_text(LEVEL)
    (folder / "libtorch_cpu.so").write_text(json.dumps(levels))
    command = [sys.executable, "level.py", *levels]
    env = {**os.environ, "MARKER": f"{REPOSITORY}/cpulaunch{MARKER}"}
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, start_new_session=True) as top:
        try:
            yield [int(top.stdout.readline()) for _ in levels]
        finally:
            os.killpg(top.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("levels", "trains"),
    [
        (["fork spawn"], 0),
        (["plain", "plain fork"], 1),
        (["handler", "torch"], 1),  # conda run
        (["plain", "handler", "torch spawn", "handler"], 2),  # with a log uploader
        (["torch", "torch handler"], 1),
        (["torch", "torch"], 0),  # compile workers
        (["torch hook handler", "torch hook handler model"], 1),  # accelerate launch, under --requeue
        (["torch hook handler model", "torch hook handler model"], 0),  # Lightning's own ranks
        (["handler", "plain"], 0),
        (["plain", "launcher", "torch handler"], 1),
    ],
    ids=str,
)
def test_the_training_process_is_neither_a_wrapper_nor_a_helper(tmp_path, levels, trains):
    with nested(tmp_path, *levels) as pids:
        assert tree.signal_targets(pids[0]) == [pids[trains]]


def test_the_walk_goes_both_ways_and_skips_the_dead(tmp_path):
    with nested(tmp_path, "plain", "launcher") as (top, inner):
        shell = tree.parent(inner)
        assert tree.descendants(top) == [shell, inner]
        assert tree.descendants(top, sparing={shell}) == []
        assert tree.job_processes(top) == [top, shell]
        assert list(tree.ancestors(inner))[:3] == [shell, top, os.getpid()]
        os.kill(shell, signal.SIGSTOP)  # so that it does not reap
        os.kill(inner, signal.SIGKILL)
        wait_until(lambda: tree.descendants(top) == [shell])
