"""The rules of a plan."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch import cpulist
from cpulaunch.errors import UserError
from cpulaunch.model import BatchJob, Host, NumaNode, OuterRank, Runtime
from cpulaunch.planner.build import make_plan
from cpulaunch.settings import Settings
from tests.machines import machine, situation

INSTALLED = Runtime(libraries={"intel": "/l/libiomp5.so", "jemalloc": "/l/libjemalloc.so.2"}, glibc=(2, 36))
FORUM = {
    "OMP_NUM_THREADS": "24",
    "OMP_PROC_BIND": "CLOSE",
    "OMP_SCHEDULE": "STATIC",
    "GOMP_CPU_AFFINITY": "0-55",
    "KMP_AFFINITY": "granularity=fine,proclist=[0-55],explicit",
}


def plan(where=None, **settings):
    return make_plan(where or situation(), Settings(**settings))


def cpus_of(made, part="cpus"):
    return [cpulist.render(getattr(rank.share, part)) for rank in made.ranks]


def notes(made):
    return " ".join(note.text for note in made.notes)


@st.composite
def situations(draw):
    cores = draw(st.integers(1, 12))
    hardware = machine(
        draw(st.integers(1, 4)),
        cores,
        draw(st.sampled_from([1, 2, 4])),
        nodes=draw(st.integers(1, min(cores, 3))),
        l3s=draw(st.integers(1, cores)),
        efficiency=draw(st.sampled_from([0, 0, cores // 2, cores - 1])),
        adjacent=draw(st.booleans()),
    )
    cpus = draw(st.just(hardware.cpus) | st.frozensets(st.sampled_from(sorted(hardware.cpus)), min_size=1))
    nodes = draw(st.frozensets(st.sampled_from([node.id for node in hardware.nodes]), min_size=1))
    quota = draw(st.none() | st.floats(0.1, 64))
    return situation(hardware, cpulist.render(cpus), memory_nodes=nodes, cpu_quota=quota)


@given(
    situations(),
    st.sampled_from([None, "socket", "numa", "l3", 1, 2, 3, 5]),
    st.sampled_from(["auto", "compact", "scatter", "none"]),
)
def test_every_plan_keeps_the_rules(where, ddp, affinity):
    made, taken = plan(where, ddp=ddp, affinity=affinity), set()
    shared = any(note.code == "ranks-share-cores" for note in made.notes)
    assert len({rank.share.threads for rank in made.ranks}) == 1
    assert not isinstance(ddp, int) or len(made.ranks) == ddp
    for rank in made.ranks:
        share = rank.share
        cores = {core for core in where.machine.cores if set(core.cpus) & set(share.cpus)}
        assert {*share.compute_cpus, *share.loader_cpus} <= set(share.cpus) <= where.grant.cpus
        assert all(len(set(core.cpus) & set(share.compute_cpus)) <= 1 for core in cores)
        assert share.threads == len(share.compute_cpus) if share.pinned else "OMP_PLACES" not in rank.env
        assert share.threads <= max((where.grant.cpu_quota or 1e9) / len(made.ranks) + 0.01, 1)
        assert set() < set(rank.memory.nodes) <= where.grant.memory_nodes
        assert shared or not cores & taken
        assert ddp != "socket" or len({core.socket for core in cores}) == 1
        taken |= cores


def test_one_process_takes_all_sockets_and_loaders_get_the_siblings():
    made = plan()
    assert (cpus_of(made, "compute_cpus"), cpus_of(made, "loader_cpus")) == (["0-7"], ["8-15"])
    assert "--ddp" in notes(made)
    assert "RANK" not in made.ranks[0].env


@pytest.mark.parametrize(
    ("where", "settings"),
    [
        (situation(cpu_quota=2.5), {}),
        (situation(), {"threads": 2}),
        (situation(environ={"OMP_NUM_THREADS": "2"}), {}),
        (situation(batch=BatchJob("slurm", "1", (Host("a", 2),), 2)), {}),
    ],
)
def test_a_small_job_is_capped_and_pins_nothing(where, settings):
    rank = plan(where, **settings).ranks[0]
    assert (rank.share.threads, len(rank.share.cpus)) == (2, 16)
    assert not {"OMP_PLACES", "OMP_PROC_BIND"} & set(rank.env)


@pytest.mark.parametrize(
    ("settings", "compute"),
    [
        ({"sockets": (1,)}, (4, 5, 6, 7)),
        ({"cpus": (2, 3, 10), "smt": True}, (2, 3, 10)),
        ({"affinity": "compact", "threads": 3}, (0, 1, 2)),
        ({"affinity": "scatter", "threads": 3}, (0, 4, 1)),
        ({"affinity": "explicit", "cpus": (5, 1, 3)}, (5, 1, 3)),
        ({"affinity": "6,2", "threads": 2}, (6, 2)),
        ({"loader_cores": 2}, (0, 1, 2, 3, 4, 5)),
    ],
)
def test_flags_choose_the_compute_cpus(settings, compute):
    share = plan(**settings).ranks[0].share
    assert (share.compute_cpus, share.pinned) == (compute, True)


@pytest.mark.parametrize(("slow", "threads"), [(8, 4), (9, 12)])
def test_efficiency_cores_compute_only_where_they_are_most(slow, threads):
    assert plan(situation(machine(1, 12, 1, efficiency=slow))).ranks[0].share.threads == threads


def test_a_sliver_of_a_socket_gets_no_rank():
    made = plan(situation(machine(cores=28, threads=1), "1-28"), ddp="socket")
    assert cpus_of(made) == ["1-27"]
    assert "CPUs 28 get no rank" in notes(made)


@pytest.mark.parametrize(
    ("sockets", "settings", "cpus"),
    [
        (2, {"ddp": 4}, ["0-2", "3-5", "6-8", "9-11"]),
        (4, {"ddp": 2}, ["0-11", "12-23"]),
        (2, {"cores_per_rank": 4}, ["0-3", "4-7", "8-11"]),
        (2, {"instances": 2, "cores_per_rank": 4}, ["0-3", "6-9"]),
    ],
)
def test_ranks_keep_to_sockets_where_they_can(sockets, settings, cpus):
    assert cpus_of(plan(situation(machine(sockets, 6, 1)), **settings)) == cpus


def test_memory_is_local_and_never_a_gpus_or_an_empty_nodes():
    first, second = machine().nodes
    gpu = NumaNode(2, frozenset(), True, {})
    hardware = machine()._replace(nodes=(first, second._replace(distances={0: 21, 1: 10, 2: 11}), gpu))
    assert [rank.memory for rank in plan(situation(hardware), ddp="socket").ranks] == [
        ("preferred", (0,)),
        ("preferred", (1,)),
    ]
    assert plan(situation(hardware, memory_nodes={0, 2}), ddp="socket").ranks[1].memory.nodes == (0,)


def test_numactl_binds_where_it_exists():
    where = situation(runtime=Runtime(numactl="/bin/numactl"))
    rank = plan(where, sockets=(1,), memory="bind").ranks[0]
    assert rank.argv == ("/bin/numactl", "--physcpubind=4-7,12-15", "--membind=1", "--", "python")
    assert rank.command == plan(where, sockets=(1,), numactl=False).ranks[0].argv == ("python",)


@pytest.mark.parametrize(("cpus", "inside"), [("0-27,56-83", "0-27"), ("28-55,84-111", "28-55")])
def test_the_forum_recipe_in_a_job_confined_to_one_socket(cpus, inside):
    where = situation(machine(cores=28), cpus, FORUM, INSTALLED)
    made = plan(where)
    rank = made.ranks[0]
    assert (rank.share.threads, rank.env["GOMP_CPU_AFFINITY"]) == (24, inside)
    assert rank.share.compute_cpus == cpulist.parse_ordered(inside)[:24]
    assert "KMP_AFFINITY has no effect" in notes(made)
    assert f"GOMP_CPU_AFFINITY names CPUs outside this rank's share, and is cut to {inside}" in notes(made)
    assert not {"OMP_SCHEDULE", "OMP_PROC_BIND"} & set(rank.unset)

    made = plan(where, omp="intel")
    assert made.ranks[0].env["KMP_AFFINITY"] == f"granularity=fine,proclist=[{inside}],explicit"
    assert "KMP_AFFINITY wins over GOMP_CPU_AFFINITY, OMP_PROC_BIND" in notes(made)


def test_each_runtime_gets_only_its_own_dialect():
    def dialect(**settings):
        env = plan(situation(machine(1, 2), runtime=INSTALLED), **settings).ranks[0].env
        return {name: env[name] for name in env if name.startswith(("KMP", "GOMP", "OMP_P", "LD_"))}

    assert dialect(spin=2) == {
        "OMP_PLACES": "{0,1,2,3},{1}",
        "OMP_PROC_BIND": "close",
        "GOMP_SPINCOUNT": "200000",
    }
    assert dialect(omp="intel", affinity="compact") == {
        "KMP_AFFINITY": "granularity=fine,proclist=[0-1],explicit",
        "KMP_BLOCKTIME": "1",
        "LD_PRELOAD": "/l/libiomp5.so",
    }


def test_thread_conflicts_name_the_winner():
    where = situation(environ={"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "3"})
    assert "in torch, MKL_NUM_THREADS=3 wins over OMP_NUM_THREADS=2" in notes(plan(where))
    made = plan(where, threads=4)
    assert made.ranks[0].env["MKL_NUM_THREADS"] == "4"
    assert "--threads 4 wins" in notes(made)


def test_the_users_allocator_stays_unless_a_flag_replaces_it():
    where = situation(environ={"LD_PRELOAD": "libx.so /a/libtcmalloc.so"}, runtime=INSTALLED)
    assert not {"LD_PRELOAD", "GLIBC_TUNABLES"} & set(plan(where).ranks[0].env)
    assert plan(where, allocator="jemalloc").ranks[0].env["LD_PRELOAD"] == "libx.so:/l/libjemalloc.so.2"


@pytest.mark.parametrize(
    ("isa", "torch", "tuned"),
    [("neon", "2.10.0+cpu", False), ("neon", "3.0.0", False), ("neon", "2.9.1", True), ("avx2", "2.10.0", True)],
)
def test_a_torch_with_its_own_allocator_is_not_said_to_be_tuned(isa, torch, tuned):
    where = situation(machine()._replace(isa=frozenset({isa})), runtime=INSTALLED._replace(torch_version=torch))
    made = plan(where)
    assert made.allocator == ("tensor" if tuned else "system")
    assert ("memory" in made.ranks[0].hooks) == tuned
    assert ("does not reach tensors" in notes(plan(where, allocator="jemalloc"))) != tuned


def test_the_default_leaves_malloc_alone_and_yields_to_the_users_settings():
    assert not [name for name in plan(situation()).ranks[0].env if "ALLOC" in name or "GLIBC" in name]
    assert plan(situation(environ={"MALLOC_ARENA_MAX": "2"})).allocator == "tensor"
    for environ in {"MALLOC_TRIM_THRESHOLD_": "0"}, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}:
        made = plan(situation(environ=environ))
        assert made.allocator == "system" and next(iter(environ)) in made.reasons["allocator"]


def test_without_its_library_the_default_changes_nothing_and_says_so():
    made = plan(situation(runtime=Runtime(tensor_allocator=False)))
    assert (made.allocator, "memory" in made.ranks[0].hooks) == ("system", False)
    assert "the tensor allocator is not built" in notes(made)


def test_glibc_is_tuned_as_its_version_allows():
    def env(glibc, **environ):
        where = situation(environ=environ, runtime=Runtime(glibc=glibc, huge_pages="madvise"))
        return plan(where, allocator="glibc").ranks[0].env

    def knobs(glibc, **environ):
        where = situation(environ=environ, runtime=Runtime(glibc=glibc))
        return plan(where, allocator="glibc").ranks[0].hooks["memory"]["knobs"]

    assert "hugetlb=1" in env((2, 35))["GLIBC_TUNABLES"]
    assert "hugetlb" not in env((2, 28))["GLIBC_TUNABLES"]
    assert "mmap_max" in knobs((2, 17))
    assert "mmap_max" not in knobs((2, 36), MALLOC_MMAP_THRESHOLD_="1")
    assert "mmap_max" not in env((2, 36))["GLIBC_TUNABLES"]  # unsafe where the hook does not arrive
    assert "GLIBC_TUNABLES" not in env(None)


def test_a_rank_of_mpirun_widens_only_a_default_binding():
    outer = OuterRank("openmpi", 1, 2, 1, 2, default_binding=True)
    assert cpus_of(plan(situation(cpus="1", outer=outer))) == ["4-7,12-15"]
    assert cpus_of(plan(situation(cpus="1-2", outer=OuterRank("openmpi", 1, 2, 1, 2)))) == ["1-2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cpus": (3, 99)}, "may not use CPU 99; choose from 0-3"),
        ({"sockets": (1,)}, "may not use socket 1; choose from 0"),
        ({"loader_cores": 4}, "at most 3"),
        ({"allocator": "tcmalloc"}, "conda install -c conda-forge gperftools"),
        ({"omp": "intel"}, "pip install intel-openmp"),
        ({"affinity": "granularity=fine,compact"}, "add --omp intel"),
        ({"ddp": 2, "instances": 2}, "only one"),
    ],
)
def test_what_cannot_be_had_is_refused_with_the_fix(settings, message):
    with pytest.raises(UserError, match=message):
        plan(situation(cpus="0-3"), **settings)


@pytest.mark.parametrize(
    ("per", "quota", "threads"), [("core", 3, [1, 1, 1]), ("socket", 1.5, [1]), ("socket", 5, [2, 2])]
)
def test_ranks_by_domain_keep_within_the_quota_and_pin_nothing(per, quota, threads):
    made = plan(situation(cpu_quota=quota), ddp=per)
    assert [(rank.share.threads, rank.share.pinned) for rank in made.ranks] == [(count, False) for count in threads]


def test_more_ranks_than_the_quota_has_cpus_are_a_warning():
    assert "4 ranks, but the cgroup's quota is 2 CPUs" in notes(plan(situation(cpu_quota=2), ddp=4))


def test_a_whole_node_that_the_scheduler_has_narrowed_is_a_warning():
    where = situation(cpus="0")._replace(batch=BatchJob("lsf", "7", (Host("a", 1),), None))
    assert "bound to 1 of this node's 16 CPUs" in notes(plan(where, whole_node=True))
