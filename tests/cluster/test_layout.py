"""Which nodes a job takes, what `plan` shows of them, and the commands that reach them."""

import pytest

from cpulaunch.cluster import remote
from cpulaunch.cluster.job_plan import describe
from cpulaunch.cluster.layout import rendezvous_from
from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job, prepare
from cpulaunch.model import BatchJob, Host
from cpulaunch.planner.build import make_plan
from cpulaunch.schedulers.registry import named
from cpulaunch.settings import Settings
from tests.machines import situation


def plan_in_job(counts, **flags):
    """On nodes of 2 sockets x 4 cores x 2 threads, with these CPU counts granted."""
    hosts = tuple(Host(f"n{number}", count) for number, count in enumerate(counts))
    here, settings = (
        situation(batch=BatchJob("slurm", "41", hosts, counts[0]) if counts else None),
        Settings(**flags),
    )
    return describe(Job(settings, None, {}, here, make_plan(here, settings, ("python",))))


def idle_text(plan):
    return next((note.text for note in plan.notes if note.code == "idle-nodes"), None)


def test_the_plan_has_a_rank_for_each_socket_of_a_thousand_nodes():
    plan = plan_in_job([16] * 1000, ddp="socket")
    last = plan.ranks[-1]
    assert (plan.world_size, last.rank, last.local_rank, last.host) == (2000, 1999, 1, "n999")
    assert (last.env["RANK"], last.env["GROUP_RANK"], last.env["WORLD_SIZE"]) == ("1999", "999", "2000")
    assert idle_text(plan) is None


def test_each_node_is_planned_within_its_own_grant():
    assert [rank.share.threads for rank in plan_in_job([16, 4], ddp="socket").ranks] == [4, 4, 2, 2]


def test_idle_nodes_are_counted():
    assert idle_text(plan_in_job([16] * 4)) == "3 of the 4 nodes of job 41 will sit idle; --ddp uses them all"
    plan = plan_in_job([16] * 4, ddp="socket", nnodes=(3, 3))
    assert plan.world_size == 6 and idle_text(plan).startswith("1 of the 4 nodes")
    assert idle_text(plan_in_job([16] * 2, nnodes=(2, 2), node_rank=1)) is None


def test_slots_are_ranks_unless_ddp_says_otherwise(tmp_path):
    (tmp_path / "hosts").write_text("a slots=3\nb\n")
    hostfile = str(tmp_path / "hosts")
    assert [rank.host for rank in plan_in_job([], hostfile=hostfile).ranks] == ["a", "a", "a", "b"]
    assert [rank.host for rank in plan_in_job([], hostfile=hostfile, ddp="socket").ranks] == [
        "a",
        "a",
        "b",
        "b",
    ]


@pytest.mark.parametrize(
    ("counts", "flags", "cause"),
    [
        ([16, 16], {"nnodes": (3, 3)}, "asks for 3 nodes, and job 41 has 2"),
        ([], {"nnodes": (2, 2), "node_rank": 2}, "needs --nnodes above 2"),
        ([], {"node_rank": 1}, "needs --nnodes above 1"),
        ([], {"nnodes": (1, 2), "rdzv_backend": "static"}, "needs an elastic rendezvous"),
        ([], {"nnodes": (2, 2), "rdzv_endpoint": "n1:0"}, "port of 0"),
        ([], {"nnodes": (2, 2), "instances": 2}, "--instances runs on one node"),
        ([], {"hostfile": "hosts", "node_rank": 1}, "--hostfile starts every node itself"),
        ([], {"hostfile": "/nowhere"}, "cannot read the host file"),
    ],
)
def test_flags_that_cannot_work_are_refused(counts, flags, cause):
    with pytest.raises(UserError, match=cause):
        plan_in_job(counts, **flags)


@pytest.mark.parametrize(
    ("flags", "place"),
    [
        ({"master_addr": "a", "node_rank": 1}, ("static", "a", 29500, 1)),
        ({"rdzv_endpoint": "a:7", "node_rank": 1}, ("static", "a", 7, 1)),
        ({"rdzv_endpoint": "a"}, ("c10d", "a", 29400, None)),
        ({"rdzv_endpoint": "a:7", "node_rank": 1, "rdzv_backend": "c10d"}, ("c10d", "a", 7, None)),
    ],
)
def test_torchruns_flags_choose_the_rendezvous(flags, place):
    rendezvous = rendezvous_from(Settings(nnodes=(2, 2), **flags), "here")
    assert (rendezvous.backend, rendezvous.host, rendezvous.port, rendezvous.node_rank) == place


def starts(name, hosts, environ):
    def agent(identity, _):
        return ["/my env/agent", identity]

    if name == "ssh":
        job = prepare(Settings(ssh="/bin/true"), None, environ)
        return remote.remote_starts(job, hosts, agent)
    return list(named(name).remote_starts(hosts, agent, environ))


def test_srun_makes_a_step_for_each_size_of_grant():
    hosts = {1: Host("a", 72), 2: Host("b", 36), 3: Host("c", 72)}
    large, small = starts("slurm", hosts, {"SLURM_NTASKS": "90", "SLURM_CPUS_PER_TASK": "2", "SLURM_JOB_ID": "4"})
    assert {"--nodelist=a,c", "--ntasks=2", "--cpus-per-task=72"} <= set(large.argv)
    assert small.nodes == {"SLURMD_NODENAME=b": 2}
    assert large.environ == {"SLURM_JOB_ID": "4", "SLURM_OVERLAP": "1"}


def test_pbsdsh_counts_lines_under_openpbs_and_nodes_under_torque(tmp_path):
    (tmp_path / "nodes").write_text("a\na\nb\nb\nc\n")
    hosts, environ = {1: Host("b", 2), 2: Host("c", 1)}, {"PBS_NODEFILE": str(tmp_path / "nodes")}
    assert [start.argv[1:3] for start in starts("openpbs", hosts, environ)] == [["-n", "2"], ["-n", "4"]]
    assert starts("torque", hosts, environ)[0].nodes == {"PBS_NODENUM=1": 1, "PBS_NODENUM=2": 2}


@pytest.mark.parametrize("name", ["ssh", "gridengine"])
def test_a_command_for_a_remote_shell_is_quoted(name):
    assert starts(name, {1: Host("b", 1)}, {})[0].argv[-2:] == ["b", "exec '/my env/agent' 1"]
