import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cpulaunch import cpulist
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.model import BatchJob
from cpulaunch.planner.build import make_plan
from cpulaunch.planner.slots import plan_slots
from cpulaunch.settings import Settings
from cpulaunch.sweep.spec import in_slot
from tests.machines import machine, situation

XEON = machine(sockets=2, cores=28)
EPYC = machine(sockets=2, cores=32, l3s=4)


def ranks(where, slots, settings):
    job = Job(settings, None, {}, where, make_plan(where, settings))
    return [in_slot(job, slots, index).plan.ranks[0] for index in range(len(slots.cpus))]


@pytest.mark.parametrize(
    ("hardware", "runs", "at_once", "cores", "count"),
    [
        (XEON, 12, 0, 4, 14),
        (XEON, 1, 0, 56, 1),
        (XEON, 2, 0, 28, 2),
        (XEON, 1000, 0, 1, 56),
        (XEON, 1000, 8, 7, 8),
        (EPYC, 8, 0, 8, 8),
        (EPYC, 12, 0, 4, 16),
    ],
)
def test_the_default_size(hardware, runs, at_once, cores, count):
    slots = plan_slots(situation(hardware), Settings(), runs, None, at_once)
    assert (slots.cores, len(slots.cpus)) == (cores, count)


def test_the_first_runs_are_spread_over_the_caches_with_local_memory():
    where = situation(EPYC)
    planned = ranks(where, plan_slots(where, Settings(), 99, 3), Settings())
    assert [cpulist.render(rank.share.cpus) for rank in planned[:2]] == ["0-2,64-66", "8-10,72-74"]
    assert [rank.memory for rank in planned] == ([("preferred", (0,))] * 4 + [("preferred", (1,))] * 4) * 2


@pytest.mark.parametrize("limit", [{"cpu_quota": 6.5}, {"batch": BatchJob("lsf", "1", (), 6)}])
def test_a_grant_that_names_no_cpus_pins_nothing(limit):
    where = situation(XEON, **limit)
    planned = ranks(where, plan_slots(where, Settings(), 99, 2), Settings())
    assert [(rank.share.threads, rank.share.pinned) for rank in planned] == [(2, False)] * 3
    with pytest.raises(UserError, match="use 6 or fewer"):
        plan_slots(where, Settings(), 99, 7)


def test_a_thread_count_sets_the_size():
    assert plan_slots(situation(XEON), Settings(threads=3, loader_cores=1), 99, None).cores == 4
    assert plan_slots(situation(XEON, environ={"OMP_NUM_THREADS": "7"}), Settings(), 99, None).cores == 7


@given(st.data())
def test_slots_are_whole_cores_of_the_grant_and_keep_to_a_domain_where_they_fit(data):
    small = st.integers(1, 3)
    shape = {name: data.draw(small) for name in ("sockets", "nodes", "l3s")}
    hardware = machine(cores=data.draw(st.integers(3, 12)), threads=data.draw(st.integers(1, 2)), **shape)
    granted = hardware.cpus - data.draw(st.sets(st.sampled_from(sorted(hardware.cpus))))
    assume(granted)
    cores, where = hardware.cores_within(granted), situation(hardware, cpulist.render(granted))
    size = data.draw(st.none() | st.integers(1, len(cores)))
    slots = plan_slots(where, Settings(), data.draw(st.integers(1, 60)), size)
    assert slots.cpus and size in (None, slots.cores)
    used = [cpu for cpus in slots.cpus for cpu in cpus]
    assert len(used) == len(set(used)) and set(used) <= granted
    for cpus, rank in zip(slots.cpus, ranks(where, slots, Settings())):
        own = [core for core in cores if set(core.cpus) & set(cpus)]
        assert sorted(cpu for core in own for cpu in core.cpus) == list(cpus) == list(rank.share.cpus)
        assert len(own) == slots.cores == rank.share.threads and rank.share.pinned
        assert set(rank.memory.nodes) == {core.node for core in own}
        if len({(core.node, core.l3) for core in own}) > 1:
            for core in own:
                assert sum((other.node, other.l3) == (core.node, core.l3) for other in cores) < slots.cores
