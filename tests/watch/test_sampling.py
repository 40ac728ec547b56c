import ctypes
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch._hook.telemetry.counters import VERSION, new_counters
from cpulaunch.process import tree
from cpulaunch.watch import procfs
from cpulaunch.watch.frames import Frame, Tally, Timeline, total
from cpulaunch.watch.sampler import CounterFolder


@given(st.text(max_size=15))
def test_a_threads_name_cannot_shift_the_fields(name):
    assert procfs.split_stat(f"12 ({name}) R 1 2\n") == (name, ["R", "1", "2"])


def test_numa_maps_counts_private_pages_in_their_own_size():
    text = (
        "55f0 default file=/usr/bin/python\\040N1=9 anon=2 dirty=2 N0=2 kernelpagesize_kB=4\n"
        "55f1 default heap anon=30 dirty=30 N0=10 N1=20 kernelpagesize_kB=4\n"
        "7f00 bind:1 anon=2 dirty=2 N1=2 kernelpagesize_kB=2048\n"
        "7f01 default\n"
    )
    assert procfs.private_bytes_by_node(text) == {0: 10 * 4096, 1: 20 * 4096 + 2 * 2**21}


def test_a_process_that_has_ended_reads_as_nothing():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        assert process.pid in tree.job_processes(os.getpid())
        assert [thread.tid for thread in procfs.threads(process.pid)] == [process.pid]
        process.communicate(b"\n")
    assert (tree.parent(process.pid), procfs.threads(process.pid), procfs.environ(process.pid)) == (None, [], {})


def test_a_timeline_stays_bounded_and_loses_nothing():
    chance, timeline, steps = random.Random(0), Timeline(limit=16), 0
    for second in range(3000):
        steps += (now := chance.randrange(1000))
        timeline.append(Frame(second, 1, {0: Tally(steps=now)}, {0: 0.5}))
        assert len(timeline.frames) <= 16
    whole = total(timeline.frames)
    assert (whole.seconds, whole.all_ranks.steps, whole.load(0)) == (3000, steps, pytest.approx(0.5))
    assert [frame.start for frame in timeline.frames] == list(range(0, 3000, 256))


def test_counts_are_read_once_and_the_files_of_ended_processes_go(tmp_path):
    folder, counters = CounterFolder(tmp_path), new_counters(str(tmp_path))
    counters.steps += 3
    (own,) = tmp_path.iterdir()
    (tmp_path / f"{2**30}-1").write_bytes(own.read_bytes())
    (tmp_path / f"{2**30}-2").write_bytes(b"half written")
    assert folder.collect()[0][0].steps == 6
    counters.steps += 2
    gains, readings = folder.collect()
    assert (gains[0].steps, list(readings), list(tmp_path.iterdir())) == (2, [os.getpid()], [own])
    assert own.stat().st_size == ctypes.sizeof(counters)
    counters.version = VERSION + 1
    assert folder.collect() == ({}, {})
