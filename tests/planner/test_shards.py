"""The plan of --split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch import cpulist
from cpulaunch.model import Runtime
from tests.machines import machine, situation, sysroot

from .test_planner import FORUM, INSTALLED, notes, plan, situations


def shards_of(made, rank=0):
    return [(cpulist.render(shard.cpus), shard.threads, shard.nodes) for shard in made.ranks[rank].shards]


@pytest.mark.parametrize(
    ("where", "settings", "expected"),
    [
        (situation(), {"split": "socket"}, [("0-3", 4, (0,)), ("4-7", 4, (1,))]),
        (situation(machine(1, 6, nodes=3)), {"split": "numa"}, [("0-1", 2, (0,)), ("2-3", 2, (1,)), ("4-5", 2, (2,))]),
        (situation(machine(1, 4)), {"split": "socket"}, [("0-1", 2, (0,)), ("2-3", 2, (0,))]),
        (situation(cpus="0-6"), {"split": "socket"}, [("0-3", 4, (0,)), ("4-6", 3, (1,))]),
        (situation(), {"split": 2, "ddp": "socket"}, [("0-1", 2, (0,)), ("2-3", 2, (0,))]),
        (situation(cpu_quota=4), {"split": "socket"}, [("0-3", 2, (0,)), ("4-7", 2, (1,))]),
        (situation(cpu_quota=4), {"split": 4}, [("", 1, ())] * 4),
        (situation(cpus="0"), {"split": 2}, [("0", 1, (0,))] * 2),
        (situation(), {"split": 1}, []),
    ],
)
def test_shards(where, settings, expected):
    assert shards_of(plan(where, **settings)) == expected


@given(situations(), st.sampled_from(["socket", "numa", "l3", 2, 3]), st.sampled_from([None, "socket", 2]))
def test_shards_keep_to_their_rank_and_apart(where, split, ddp):
    for rank in plan(where, split=split, ddp=ddp).ranks:
        cpus = [cpu for shard in rank.shards for cpu in shard.cpus]
        assert set(cpus) <= set(rank.share.compute_cpus)
        assert sum(shard.threads for shard in rank.shards) <= max(rank.share.threads, len(rank.shards))
        assert len(cpus) == len(set(cpus)) or len(rank.shards) > len(rank.share.compute_cpus)
        assert not rank.shards or "OMP_PLACES" not in rank.env


@pytest.mark.parametrize(
    ("where", "settings", "reason"),
    [
        (situation(cpus="0"), {}, "one thread"),
        (situation(), {"compile": True}, "--compile"),
        (situation(runtime=Runtime(torch_version="2.4.1")), {}, "torch 2.4.1 is older"),
    ],
)
def test_a_warning_says_why_it_is_off(where, settings, reason):
    made = plan(where, split="socket", **settings)
    assert "split" not in made.ranks[0].hooks
    assert [note.warning for note in made.notes if reason in note.text and "--split is off" in note.text] == [True]


def test_openmp_pins_nothing():
    made = plan(situation(environ=FORUM), split="socket")
    assert set(made.ranks[0].unset) == {"OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
    assert "--split places the threads itself" in notes(made)
    assert plan(situation(runtime=INSTALLED), split=2, omp="intel").ranks[0].env["KMP_AFFINITY"] == "disabled"


def test_tcmalloc_is_warned_of_between_nodes():
    runtime = Runtime(libraries={"tcmalloc": "/l/libtcmalloc.so.4"}, glibc=(2, 36))
    for sockets in 1, 2:
        made = plan(situation(machine(sockets), runtime=runtime), split="socket", allocator="tcmalloc")
        assert ("other shards' memory" in notes(made)) == (sockets == 2)


def test_plan_shows_shards_and_the_note_points_to_them(launch, tmp_path):
    root = sysroot(tmp_path / "root")
    assert "--split" in notes(plan()) and "several sockets" not in notes(plan(split="socket"))
    [rank] = launch("plan", "--split", "--json", "--sysroot", root).json()["ranks"]
    assert rank["shards"][1] == {"cpus": [4, 5, 6, 7], "threads": 4, "nodes": [1]}
    rows = launch("plan", "--split", "--sysroot", root).succeeds().out.splitlines()
    assert rows[3].split() == ["shard", "1", "4", "4-7", "local", "1"]
