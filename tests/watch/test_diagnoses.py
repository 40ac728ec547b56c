"""The advice on large machines, and from outside."""

import os
import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from cpulaunch._hook.telemetry.counters import SUMS
from cpulaunch.cli.invocation import parse
from cpulaunch.model import NumaNode, Runtime
from cpulaunch.planner.build import make_plan
from cpulaunch.settings import Settings
from cpulaunch.watch import summary
from cpulaunch.watch.diagnose import judge
from cpulaunch.watch.diagnose.evidence import flag_values
from cpulaunch.watch.frames import Tally
from cpulaunch.watch.job import History, WatchedJob, _has_ddp_code
from cpulaunch.watch.sampler import Sampler
from tests.machines import machine, situation
from tests.watch.histories import history, second

BIG = machine(sockets=1, cores=96, threads=1)
SMALL = machine(sockets=1, cores=8, threads=1)
SMT = machine(sockets=1, cores=28, threads=2)
TWO_SOCKETS = machine(sockets=2, cores=8, threads=1)


def warnings(seen, given):
    """Of a plan on the job's machine, which has tcmalloc."""
    known = situation(seen.job.machine, runtime=Runtime(libraries={"tcmalloc": "/lib"}, glibc=(2, 36)))
    return {note.code for note in make_plan(known, Settings(**given)).notes if note.warning} - {"several-sockets"}


def found(seen):
    """Each finding's flags by its code. All of them must give a plan on that machine."""
    verdict = judge(seen, seen.timeline.frames)
    assert verdict.judged
    for finding in verdict.findings:
        warnings(seen, parse([*finding.flags.split(), "train.py"], {})[0].given)
    return {finding.code: finding.flags for finding in verdict.findings}


def text(seen):
    return " ".join(summary.verdict_text(seen, judge(seen, seen.timeline.frames)).split())


def test_every_4th_batch_is_slow_and_free_hyperthreads_take_more_workers():
    use = second(28, 4, waiting=0.6, batch_cpu=0.39, slow_batches=2.5, slow_in_rhythm=2.5)
    seen = history(SMT, use, workers=4)
    assert found(seen) == {"starved-loader": "--workers 12"}
    assert "every 4th batch is slow" in text(seen)
    assert "12 workers would keep up; there are 4" in text(seen)


def test_without_hyperthreads_the_workers_get_cores():
    seen = history(BIG, second(96, 4, waiting=0.6, batch_cpu=0.39), workers=4)
    assert found(seen) == {"starved-loader": "--workers 9 --loader-cores 9"}


def test_an_iterable_dataset_is_never_advised_a_flag_that_it_would_refuse():
    for use in (
        second(8, 2, waiting=0.6, batch_cpu=0.2),
        second(8, 2, waiting=0.6, batch_blocked=0.2),
        second(8, 8, batch_cpu=0.001),
    ):
        seen = history(SMALL, use, workers=int(use.worker_seconds), iterable=True)
        (flags,) = found(seen).values()
        assert "--workers" not in flags
        assert "set num_workers to" in text(seen)


def test_96_threads_plus_workers_on_96_cpus():
    use = second(96, 8, batch_cpu=0.6, trainer_run=90, trainer_queued=6)
    assert found(history(BIG, use, workers=8)) == {"oversubscribed": "--workers 6 --loader-cores 6"}


def test_the_same_workers_on_cores_of_their_own_are_healthy():
    use = second(88, 8, batch_cpu=0.6, trainer_queued=3)
    assert found(history(BIG, use, workers=8, settings=Settings(loader_cores=8))) == {}


def test_24_busy_workers_on_8_cpus():
    use = second(8, 24, waiting=0.5, batch_cpu=0.6, trainer_run=2, worker_queued=18)
    assert found(history(SMALL, use, workers=24)) == {"oversubscribed": "--workers 6 --loader-cores 6"}


def test_24_workers_that_wait_on_io_are_healthy():
    use = second(8, 24, batch_cpu=0.02, batch_blocked=1.9, trainer_queued=0.3)
    assert found(history(SMALL, use, workers=24)) == {}


def test_idle_workers_give_their_cores_back():
    seen = history(BIG, second(88, 8, batch_cpu=0.05), workers=8, settings=Settings(loader_cores=8))
    assert found(seen) == {"idle-workers": "--workers 2 --loader-cores 0"}


def test_more_workers_are_advised_only_as_far_as_they_wait_on_io():
    use = second(1, 2, steps=10, waiting=0.99, batch_cpu=0.08, batch_blocked=0.12)
    assert found(history(machine(1, 2, 1), use, workers=2)) == {"slow-storage": "--workers 5"}


def test_other_programs_load_is_a_note_and_no_diagnosis():
    halved = {"main_run": 0.3, "main_queued": 0.7, "trainer_run": 2.4, "trainer_queued": 5.6}
    seen = history(SMALL, second(8, 2, waiting=0.3, batch_cpu=0.005, worker_queued=1.9, **halved), workers=2)
    assert found(seen) == {}
    assert "note: Other programs took" in text(seen)


def test_other_programs_load_does_not_hide_a_starved_loader():
    use = second(1, 2, waiting=0.65, batch_cpu=0.05, main_run=0.04, trainer_run=0.04, main_queued=0.4)
    seen = history(SMALL, use, workers=2)
    assert list(found(seen)) == ["starved-loader"]
    assert "4 ms to train on" in text(seen)


def test_a_rank_with_slow_data_is_the_straggler():
    def use(rank):
        if rank:
            return second(8, 2, waiting=0.6, batch_blocked=0.19)
        return second(8, 2, main_run=0.4, trainer_run=3.2, batch_cpu=0.01)

    seen = history(TWO_SOCKETS, use, workers=2, settings=Settings(ddp="socket"))
    assert found(seen) == {"straggler": "--workers 6", "slow-storage": "--workers 6"}
    assert "Rank 1 holds the others up" in text(seen)


def test_even_ranks_and_independent_instances_have_no_straggler():
    assert found(history(TWO_SOCKETS, second(8), settings=Settings(ddp=2))) == {}
    seen = history(
        TWO_SOCKETS,
        lambda rank: second(8, main_run=1 if rank else 0.4),
        settings=Settings(instances=2),
        distributed=False,
    )
    assert found(seen) == {}


def test_remote_memory_is_named_for_the_rank_that_has_it():
    seen = history(TWO_SOCKETS, second(8), settings=Settings(ddp="socket"), pages={0: 9 << 30, 1: 1 << 30})
    assert found(seen) == {"remote-memory": "--memory bind"}
    assert "(rank 1) [remote-memory] - 9.0 GiB of 10.0 GiB (90%) lie on node 0" in text(seen)


def test_one_process_over_two_sockets_gets_a_note():
    seen = history(TWO_SOCKETS, second(16), pages={0: 9 << 30, 1: 1 << 30})
    assert found(seen) == {}
    assert "spans 2 sockets" in text(seen)
    assert "--split, --ddp socket or --sockets 0 is often faster" in text(seen)


def test_real_pages_are_remote_for_cpus_said_to_be_on_another_node():
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("this kernel has no NUMA support")
    hardware = machine(sockets=1, cores=os.cpu_count(), threads=1)
    nodes = (NumaNode(0, frozenset(), True, {}), NumaNode(999, hardware.cpus, True, {}))
    job = WatchedJob("", hardware._replace(nodes=nodes))
    held = b"\1" * (128 << 20)
    sample = Sampler(os.getpid(), job).sample()
    (view,) = sample.views.values()
    assert job.remote_bytes(view) >= len(held)
    seen = History(job)
    for start in range(3):
        seen.add(sample._replace(frame=replace(sample.frame, start=start, seconds=1)))
    assert found(seen)["remote-memory"] == "--memory bind"


@pytest.mark.parametrize(
    ("workers", "counts", "expected"),
    [
        (2, {"main_run": 1, "trainer_run": 8, "worker_run": 0.2}, None),
        (2, {"main_run": 0.3, "trainer_run": 2.4, "worker_run": 2}, "starved-loader"),
        (2, {"main_run": 0.3, "trainer_run": 2.4, "worker_disk_seconds": 1.8}, "slow-storage"),
        (8, {"main_run": 1, "trainer_run": 7.7, "worker_run": 0.3}, "idle-workers"),
        (24, {"main_run": 0.3, "trainer_run": 2, "worker_run": 6, "worker_queued": 17}, "oversubscribed"),
        (0, {"main_run": 1, "trainer_run": 1.1}, "serial-phase"),
    ],
)
def test_from_outside(workers, counts, expected):
    seen = history(SMALL, Tally(worker_seconds=workers, **counts), workers=workers, outside=True)
    assert list(found(seen)) == ([expected] if expected else [])


def test_where_the_cpus_hold_fewer_workers_than_would_keep_up_only_the_advised_count_is_named():
    seen = history(machine(1, 2, 1), second(2, waiting=0.5, batch_cpu=0.05, main_run=1, trainer_run=1.5))
    assert found(seen) == {"starved-loader": "--workers 1 --loader-cores 1"}
    assert "Give the loader 1 worker; more would take CPUs that the model needs" in text(seen)
    assert "2 workers" not in text(seen)


def random_second(chance, workers):
    pick = chance.choice
    rare = [
        {"stalls": 0.5, "stall_seconds": 0.6, "long_fetches": 0.5},
        {"epochs": min(workers, 1), "epoch_wait_seconds": 0.3},
        {"trainer_user": 0.5, "trainer_system": 0.5, "minor_faults": 300_000},
        {"worker_disk_seconds": 0.9 * workers},
        {"main_run": 0.3},
    ]
    return second(
        pick([1, 1, 2, 8]),
        workers,
        waiting=pick([0, 0.3, 0.7]),
        batch_cpu=pick([0.001, 0.05, 0.4]),
        batch_blocked=pick([0, 0, 0.3]),
        worker_queued=pick([0, workers]),
        trainer_queued=pick([0, 0, 1]),
        **{name: count for counts in rare if chance.random() < 0.15 for name, count in counts.items()},
    )


def random_history(chance):
    """And the settings of its launch."""

    def some(**values):
        return {name: value for name, value in values.items() if chance.random() < 0.25}

    hardware = chance.choice([machine(1, 4, 1), SMALL, SMT, TWO_SOCKETS])
    workers, outside = chance.choice([0, 1, 2, 4, 12, 40]), chance.random() < 0.2
    given = some(ddp=2, fast=True, threads=1, loader_cores=1, workers=workers, force_threads=True, affinity="none")
    loop = some(iterable=True, persistent=True, prefetch=chance.choice([8, 64]), threads=64)
    loop |= some(slow_dtype="bfloat16") | {"graph_nodes": 5000, **(some(largest_tensor=9) or {"largest_tensor": 10**8})}
    loop |= {"script_threads": 64, "script_site": "train.py:1"} if "threads" in loop else {}
    job = {"has_ddp_code": "ddp" in given or chance.random() < 0.5, **some(cpu_quota=2, allocator="glibc")}
    uses = [random_second(chance, workers) for _ in range(2)]
    if outside:
        uses = [replace(use, **dict.fromkeys(SUMS, 0)) for use in uses]
    return history(hardware, uses.__getitem__, workers, Settings(**given), outside, job=job, **loop), given


def assert_consistent(seed):
    """Returns the codes of the findings."""
    seen, given = random_history(random.Random(seed))
    advised, said, view = found(seen), f"{seed}: {text(seen)}", seen.views[0]
    pairs = [pair for flags in advised.values() for pair in flag_values(flags).items()]
    flags = dict(pairs)
    assert len(set(pairs)) == len(flags), said
    counts = r"(\d+) workers? would keep up|(?:loader|need:) (\d+) worker|--workers (\d+)|to (\d+) in|(\d+) would do"
    assert len({"".join(count) for count in re.findall(counts, said)}) <= 1, said
    assert not ("idle-workers" in advised and advised.keys() & {"starved-loader", "slow-storage"}), said
    assert not (view.loop and view.loop.iterable and "--workers" in flags), said

    unchanged = {f"--workers {len(view.workers)}", "--fast" * given.get("fast", False)} - {""}
    if view.loop:
        unchanged |= {f"--prefetch {view.loop.prefetch}", f"--threads {view.loop.threads}"}
        assert int(flags.get("--prefetch", 64)) >= view.loop.prefetch, said
        assert "--watch" not in said
    assert not unchanged & set(advised.values()), said
    assert seen.job.has_ddp_code or "--ddp" not in said
    assert not (given.get("fast") and "--fast" in said)

    # All of the advice, added to the command, is a launch that gives no new warning.
    added = parse([*" ".join(advised.values()).split(), "train.py"], {})[0].given
    assert warnings(seen, {**given, **added}) <= warnings(seen, given), said
    return list(advised)


def test_advice_agrees_with_itself_and_changes_something():
    codes = Counter(code for seed in range(400) for code in assert_consistent(seed))
    assert len(codes) >= 10, codes


def test_ranks_are_advised_only_to_a_script_with_ddp_code(tmp_path):
    use = second(1.1)
    assert found(history(SMALL, use)) == {"serial-phase": "--ddp 4"}
    assert found(history(SMALL, use, job={"has_ddp_code": False})) == {"serial-phase": "--fast"}
    (tmp_path / "plain.py").write_text("import torch  # no init_process_group here")
    (tmp_path / "ranks.py").write_text("import torch\ntorch.distributed.init_process_group()")
    shown = [_has_ddp_code(["python", name, "ranks.py"], str(tmp_path)) for name in ("plain.py", "ranks.py", "no.py")]
    assert shown == [False, True, False]


@pytest.mark.parametrize(
    ("largest", "step", "threads", "expected"),
    [
        (200_000, 0.003, 96, {"tiny-model": "--threads 6"}),
        (200_000, 0.003, 6, {}),  # The advice was followed, and is not taken back.
        (4_000_000, 0.003, 96, {}),
        (200_000, 0.2, 96, {}),  # The time goes to something that the graph does not show.
    ],
)
def test_a_tiny_model_on_a_large_node(largest, step, threads, expected):
    loop = {"threads": threads, "graph_nodes": 20, "largest_tensor": largest, "recent": ((step, 0.0),) * 9}
    assert found(history(BIG, second(threads, steps=1 / step), **loop)) == expected


def test_emulated_products_are_not_blamed_on_python():
    assert found(history(SMALL, second(1.1), slow_dtype="float16")) == {"slow-precision": "--fast"}


def test_a_slow_shard_is_named():
    use = second(16, split_passes=20, split_seconds=0.9, shard_idle_seconds=0.3)
    said = text(history(TWO_SOCKETS, use, shard_seconds=(0.015, 0.045)))
    assert "shards wait 33% of their time for the slowest" in said
    assert "note: Shard 1 holds the others up" in said
    assert "spans 2 sockets" not in said
