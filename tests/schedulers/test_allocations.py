"""What is read from each scheduler's variables, files and commands."""

import os

import pytest

from cpulaunch.errors import UserError
from cpulaunch.model import Host
from cpulaunch.schedulers import pbs
from cpulaunch.schedulers.allocation import node_grant, read_batch
from cpulaunch.schedulers.launchers import read_outer_rank
from cpulaunch.schedulers.registry import named

HERE = os.uname().nodename
SLURM = {
    "SLURM_JOB_ID": "41",
    "SLURM_JOB_NODELIST": "n[01-03]",
    "SLURM_JOB_CPUS_PER_NODE": "72(x2),36",
    "SLURMD_NODENAME": "n01",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
SRUN = {
    **SLURM,
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "n[02-03]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
    "SLURM_CPUS_ON_NODE": "72",
    "SLURMD_NODENAME": "n02",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """`files(name, text)` writes a file; with `program=True`, a command on tmp_path that prints the text."""
    monkeypatch.setattr(os, "cpu_count", lambda: 112)
    monkeypatch.setattr(pbs, "CPUSET_PATH", str(tmp_path / "cpuset"))

    def write(name, text, program=False):
        path = tmp_path / name
        path.write_bytes((f"#!/bin/sh\n/bin/cat <<'END'\n{text}\nEND\n" if program else text).encode())
        path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def torque(files, tmp_path):
    nodes = files("nodes", f"{HERE}\r\n{HERE}\r\nb\r\nb\r\n\r\n")
    return {"PBS_JOBID": "12.server.edu", "PBS_NUM_PPN": "2", "PBS_NODEFILE": nodes, "PATH": str(tmp_path)}


def test_outside_a_job_there_is_nothing():
    assert read_batch({"JOB_ID": "a CI run"}) is None
    assert read_batch(SLURM, scheduler="none") is None
    assert read_outer_rank({"LOCAL_RANK": "0"}) is None


def test_slurm_gives_each_node_its_count_and_this_one_first():
    job = read_batch({**SLURM, "SLURMD_NODENAME": "n03"})
    assert (job.job_id, job.cpus, job.hosts) == ("41", 36, (("n03", 36), ("n01", 72), ("n02", 72)))
    assert read_batch(SLURM, whole_node=True).cpus is None


def test_a_step_keeps_to_its_own_nodes_and_cpus():
    one_task = {"SLURM_STEP_NODELIST": "n02", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_TASKS_PER_NODE": "1"}
    environ = {**SRUN, **one_task, "SLURM_CPUS_PER_TASK": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    assert read_batch(environ).hosts == (("n02", 4),)
    assert read_outer_rank(environ) is None


HETEROGENEOUS = {
    **SLURM,
    "SLURM_HET_SIZE": "2",
    "SLURM_JOB_ID_HET_GROUP_0": "41",
    "SLURM_JOB_NODELIST_HET_GROUP_0": "n[01-02]",
    "SLURM_JOB_CPUS_PER_NODE_HET_GROUP_0": "8(x2)",
    "SLURM_JOB_NODELIST_HET_GROUP_1": "big1,n02",
    "SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1": "8,4",
}


def test_a_heterogeneous_job_has_the_nodes_of_all_components_and_a_step_for_each():
    hosts = read_batch(HETEROGENEOUS).hosts
    assert hosts == (("n01", 8), ("n02", 8), ("big1", 8))
    starts = named("slurm").remote_starts({1: hosts[1], 2: hosts[2]}, lambda *_: [], HETEROGENEOUS)
    assert [(start.argv[4], start.argv[-1]) for start in starts] == [
        ("--nodelist=n02", "--het-group=0"),
        ("--nodelist=big1", "--het-group=1"),
    ]
    submitted_from_it = read_batch({**HETEROGENEOUS, "SLURM_JOB_ID": "50"})
    assert [host.name for host in submitted_from_it.hosts] == ["n01", "n02", "n03"]


@pytest.mark.parametrize(
    ("left", "limit", "used", "seconds"),
    [
        ("1:30 L", "?", "?", 5400),
        ("0:5 E", "120.0/node1", "600 second(s)", 6600),
        ("1:50 X", "120.0", "600 second(s)", 6600),
        ("00:05:00 E", "02:00:00", "00:10:00", 6600),
        ("0:5 E", "-", "600 second(s)", None),
        ("-", "-", "600 second(s)", None),
    ],
)
def test_lsfs_time_left_is_that_to_the_limit_and_never_an_estimate(tmp_path, left, limit, used, seconds):
    answers = f"time_left) echo '{left}';; runtimelimit) echo '{limit}';; run_time) echo '{used}';;"
    (tmp_path / "bjobs").write_text(f'#!/bin/sh\ncase "$3" in {answers} esac')
    (tmp_path / "bjobs").chmod(0o755)
    assert named("lsf")("7", {"PATH": str(tmp_path)}).time_left() == seconds


def test_a_login_node_is_not_capped_by_the_allocation():
    job = read_batch({name: value for name, value in SLURM.items() if name != "SLURMD_NODENAME"})
    assert (job.cpus, [note.code for note in job.notes]) == (None, ["outside-allocation"])


def test_torque_keeps_to_its_slots_and_says_so(torque):
    job = read_batch(torque)
    assert (job.scheduler, job.cpus, job.hosts) == ("torque", 2, ((HERE, 2), ("b", 2)))
    assert "--whole-node" in job.notes[0].text and job.notes[0].warning
    assert read_batch(torque, whole_node=True).cpus is None


@pytest.mark.parametrize(
    ("slots", "jobs", "cpus"),
    [
        (2, "0/12.server, 1/12.server", None),
        (2, "0-1/12.server.edu", None),
        (4, "0,2/12.server,1,3/12.server", None),
        (4, "0-1/12.server", 2),
        (4, "0-1/12.server,2-3/121.server", 2),
    ],
)
def test_torque_goes_past_its_slots_only_when_they_are_all(torque, files, slots, jobs, cpus):
    files("pbsnodes", f"{HERE}\n     state = job-exclusive\n     np = {slots}\n     jobs = {jobs}", program=True)
    assert read_batch(torque).cpus == cpus
    on_another_node = {"PATH": torque["PATH"], **node_grant(read_batch(torque), Host("b", 2), {})}
    assert read_batch(on_another_node).cpus == cpus


@pytest.mark.parametrize(("cpuset", "cpus"), [("/torque/12.server.edu\n", None), ("/user.slice\n", 2)])
def test_torque_trusts_its_own_cpuset(torque, files, cpuset, cpus):
    files("cpuset", cpuset)
    assert read_batch(torque).cpus == cpus


def test_a_node_without_the_node_file_is_a_job_of_one_host(torque):
    assert read_batch({**torque, "PBS_NODEFILE": "/nowhere"}).hosts == ((HERE, 2),)


def test_a_job_that_a_rank_submits_does_not_inherit_its_nodes_grant():
    on_a_node = {**SLURM, **node_grant(read_batch(SLURM), Host("n02", 72), SLURM)}
    assert read_batch(on_a_node).hosts == (("n02", 72),)
    assert len(read_batch({**on_a_node, "SLURM_JOB_ID": "42"}).hosts) == 3


@pytest.mark.parametrize(
    ("old", "new"), [("]]", ""), ('"slurm"', '"x"'), ('"slurm"', "1"), ("72", '"many"'), ("[]", "1"), ("[", "[" * 9999)]
)
def test_a_damaged_node_grant_costs_one_line(capfd, old, new):
    damaged = {
        name: value.replace(old, new) for name, value in node_grant(read_batch(SLURM), Host("n02", 72), SLURM).items()
    }
    assert (read_batch({**SLURM, **damaged}), read_outer_rank({**SLURM, **damaged})) == (read_batch(SLURM), None)
    assert capfd.readouterr().err == "cpulaunch: ignoring CPULAUNCH_NODE_GRANT, which is damaged; unset it\n"


def test_openpbs_counts_cpus_not_lines(files, tmp_path):
    environ = {"PBS_JOBID": "7.pbs", "NCPUS": "8", "OMP_NUM_THREADS": "8", "PATH": str(tmp_path)}
    environ["PBS_NODEFILE"] = files("nodes", "a.site\na.site\nb.site\n")
    job = read_batch(environ)
    assert (job.scheduler, job.hosts) == ("openpbs", (("a.site", 8), ("b.site", 8)))
    assert job.own_variables == {"OMP_NUM_THREADS"}
    assert not read_batch({**environ, "OMP_NUM_THREADS": "3"}).own_variables
    files("qstat", "Job Id: 7.pbs\n    exec_host = a/0*8+a/1*8+\n\tb/0*4\n    Join_Path = n", program=True)
    assert read_batch(environ).hosts == (("a.site", 16), ("b.site", 4))


def test_lsf_and_grid_engine_add_up_a_hosts_slots(files):
    lsf = read_batch({"LSB_JOBID": "5", "LSB_MCPU_HOSTS": "a 1 b 8 a 7 "})
    table = files("pe", "a 1 short@a UNDEFINED\r\nb 8 all@b UNDEFINED\r\na 7 all@a 0,0\r\n")
    grid = read_batch({"JOB_ID": "5", "NSLOTS": "16", "PE_HOSTFILE": table})
    assert (lsf.cpus, lsf.hosts) == (grid.cpus, grid.hosts) == (8, (("a", 8), ("b", 8)))
    assert read_batch({"JOB_ID": "5", "NSLOTS": "4"}).hosts == ((HERE, 4),)


def test_a_flux_that_does_not_answer_is_no_job(tmp_path):
    assert read_batch({"FLUX_URI": "local:///gone", "PATH": str(tmp_path)}) is None


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        ({**SLURM, "SLURM_JOB_NODELIST": "n[01-"}, "SLURM_JOB_NODELIST: 'n[01-'"),
        ({**SLURM, "SLURM_JOB_CPUS_PER_NODE": "72(x2"}, "SLURM_JOB_CPUS_PER_NODE: '72(x2'"),
        ({**SLURM, "SLURM_JOB_CPUS_PER_NODE": "72"}, "names 3 nodes and SLURM_JOB_CPUS_PER_NODE counts 1"),
        ({**SLURM, "SLURM_JOB_CPUS_PER_NODE": "1(x999999999)"}, "more than 100,000"),
        ({"LSB_JOBID": "5", "LSB_MCPU_HOSTS": "a 8 b"}, "LSB_MCPU_HOSTS: 'a 8 b'"),
        ({"LSB_JOBID": "5", "LSB_MCPU_HOSTS": "a b"}, "LSB_MCPU_HOSTS: 'b'"),
        ({"PBS_JOBID": "5", "PBS_NODEFILE": os.devnull}, "names no host"),
        ({"JOB_ID": "5", "PE_HOSTFILE": os.devnull}, "names no host"),
        ({"JOB_ID": "5", "NSLOTS": "-1"}, "NSLOTS: '-1'"),
        ({**SLURM, "LSB_JOBID": "5", "LSB_HOSTS": "a"}, "slurm job 41 and lsf job 5 are set"),
    ],
)
def test_bad_variables_are_named(environ, cause):
    with pytest.raises(UserError) as caught:
        read_batch(environ)
    assert cause in str(caught.value)


def test_of_two_schedulers_the_one_that_lists_this_host_wins(torque):
    job = read_batch({**SLURM, **torque})
    assert job.scheduler == "torque" and "two-schedulers" in [note.code for note in job.notes]
    assert read_batch({**SLURM, **torque}, scheduler="slurm").scheduler == "slurm"
    slurm_here = {**SLURM, "SLURM_JOB_NODELIST": f"{HERE},a,b", "SLURMD_NODENAME": HERE}
    assert read_batch({**slurm_here, **torque, "PBS_NODEFILE": "/gone"}).scheduler == "slurm"


def test_slurms_imitation_of_pbs_is_still_slurm():
    job = read_batch({**SLURM, "PBS_JOBID": "41"})
    assert (job.scheduler, job.notes) == ("slurm", ())


def test_an_srun_task_gets_torchruns_variables():
    outer = read_outer_rank(SRUN)
    assert (outer.rank, outer.world_size, outer.local_rank, outer.local_world_size, outer.cpus) == (
        1,
        3,
        1,
        2,
        36,
    )
    expected = {"RANK": "1", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "n02"}
    assert expected.items() <= outer.env.items()
    last = read_outer_rank({**SRUN, "SLURM_NODEID": "1", "SLURM_PROCID": "2", "SLURM_LOCALID": "0"})
    assert (last.local_world_size, last.env["MASTER_PORT"]) == (1, outer.env["MASTER_PORT"])
    assert "MASTER_PORT" not in read_outer_rank({**SRUN, "MASTER_PORT": "1234"}).env


def test_slurm_jobs_and_steps_near_in_time_get_different_ports():
    steps = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(500) for step in range(4)]
    ports = {int(read_outer_rank({**SRUN, **step}).env["MASTER_PORT"]) for step in steps}
    assert len(ports) == len(steps) and min(ports) > 1024 and max(ports) < 29400


@pytest.mark.parametrize(
    "environ",
    [
        {**SLURM, "SLURM_NTASKS": "4"},
        {**SRUN, "SLURM_STEP_ID": "4294967290"},
        {**SRUN, "SLURM_PTY_PORT": "4000"},
        {**SRUN, **node_grant(None, Host("n02", None), SRUN)},
        {
            **SRUN,
            **dict.fromkeys(OPEN_MPI, "0"),
            "OMPI_COMM_WORLD_SIZE": "1",
            "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        },
    ],
    ids=["batch script", "salloc", "srun --pty", "our own agent", "mpirun -n 1"],
)
def test_these_are_no_ranks(environ):
    assert read_outer_rank(environ) is None


def test_the_innermost_launcher_wins():
    assert read_outer_rank({**SRUN, **OPEN_MPI}).launcher == "openmpi"
    assert read_outer_rank({**SRUN, "PMI_RANK": "1", "PMI_SIZE": "3"}).launcher == "srun"
    torchrun = {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    outer = read_outer_rank({**SRUN, **OPEN_MPI, **torchrun})
    assert (outer.launcher, outer.own_variables, outer.env) == ("torchrun", {"OMP_NUM_THREADS"}, {})


def test_only_open_mpis_default_binding_may_widen():
    assert read_outer_rank(OPEN_MPI).default_binding
    assert not read_outer_rank({**OPEN_MPI, "OMPI_MCA_hwloc_base_binding_policy": "core"}).default_binding


def test_flux_tasks_are_dealt_in_blocks():
    job = {"FLUX_JOB_ID": "ƒ2", "FLUX_JOB_SIZE": "5", "FLUX_JOB_NNODES": "2"}
    tasks = [{"FLUX_TASK_RANK": str(rank), "FLUX_TASK_LOCAL_ID": str(rank % 3)} for rank in range(5)]
    ranks = [read_outer_rank({**job, **task}) for task in tasks]
    assert [(rank.env["GROUP_RANK"], rank.local_world_size) for rank in ranks] == [("0", 3)] * 3 + [("1", 2)] * 2


def test_ranks_that_contradict_themselves_are_refused():
    with pytest.raises(UserError, match="rank 9 of 4"):
        read_outer_rank({**OPEN_MPI, "OMPI_COMM_WORLD_RANK": "9"})
