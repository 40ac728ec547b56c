"""Reading machines, cgroups and temp dirs."""

import shutil
import sys
from pathlib import Path

import pytest

from cpulaunch import cpulist
from cpulaunch.errors import UserError
from cpulaunch.launch.job import prepare
from cpulaunch.probe.capture import open_root, write_capture
from cpulaunch.probe.hardware import read_hardware
from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import read_runtime, temp_dirs
from cpulaunch.settings import Settings
from tests.machines import CPU, NODE, machine, sysroot, write

V2 = "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"


def read(root):
    return read_hardware(open_root(str(root)), recorded=True)


@pytest.mark.parametrize("masks_only", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"adjacent": True, "threads": 4},
        {"cores": 16, "nodes": 2, "l3s": 4},
        {"sockets": 1, "efficiency": 2},
    ],
)
def test_a_machine_reads_back(tmp_path, shape, masks_only):
    assert read(sysroot(tmp_path, masks_only=masks_only, **shape))[0] == machine(**shape)


def test_offline_cpus_and_a_missing_node_folder(tmp_path):
    sysroot(tmp_path, cores=2)
    (tmp_path / CPU / "online").unlink()
    shutil.rmtree(tmp_path / NODE)
    found, grant = read(write(tmp_path, {f"{CPU}/cpu0/online": 0}))
    assert [core.cpus for core in found.cores] == [(1, 5), (4,), (2, 6), (3, 7)]
    assert grant.memory_nodes == {0}


@pytest.mark.parametrize("package_ids", [(36, 8442), (-1, -1)])
def test_sockets_are_numbered_from_zero(tmp_path, package_ids):
    ids = {f"{CPU}/cpu{cpu}/topology/physical_package_id": package_ids[cpu // 2] for cpu in range(4)}
    found, _ = read(write(sysroot(tmp_path, cores=2, threads=1), ids))
    assert [core.socket for core in found.cores] == [0, 0, 1, 1]


def test_where_each_core_is_an_unnamed_package_the_nodes_are_the_sockets(tmp_path):
    files = {f"{CPU}/cpu{cpu}/topology/physical_package_id": -1 for cpu in range(4)}
    files |= {f"{CPU}/cpu{cpu}/topology/core_siblings_list": cpu for cpu in range(4)}
    found, _ = read(write(sysroot(tmp_path, cores=2, threads=1), files))
    assert [core.socket for core in found.cores] == [0, 0, 1, 1]


@pytest.mark.parametrize(("speeds", "slow"), [((50, 52, 39, 39), [2, 3]), ((50, 52, 49, 48), [])])
def test_efficiency_cores_by_frequency(tmp_path, speeds, slow):
    files = {f"{CPU}/cpu{cpu}/cpufreq/cpuinfo_max_freq": speed for cpu, speed in enumerate(speeds)}
    found, _ = read(write(sysroot(tmp_path, sockets=1, threads=1), files))
    assert [core.cpus[0] for core in found.cores if core.efficiency] == slow


@pytest.mark.parametrize(
    ("cpuinfo", "isa"),
    [
        ("flags\t: avx2 avx512f amx_tile amx_bf16", {"avx2", "avx512", "amx", "bf16"}),
        ("Features\t: asimd sve bf16\nCPU part\t: 0xd40", {"neon", "sve", "bf16"}),
        ("cpu\t\t: POWER10 (architected)", {"vsx", "mma"}),
    ],
)
def test_instruction_sets(tmp_path, cpuinfo, isa):
    assert read(write(sysroot(tmp_path), {"proc/cpuinfo": cpuinfo}))[0].isa == isa


def confined(root):
    files = {
        "proc/self/mountinfo": f"{V2}\n31 1 0:27 / /home/private rw - nfs server:/ rw",
        "proc/self/cgroup": "0::/job/step",
        "proc/self/status": "Name:\tprivate\nCpus_allowed_list:\t1-15",
        "sys/fs/cgroup/job/cpuset.cpus.effective": "0-3",
        "sys/fs/cgroup/job/cpuset.mems.effective": "0",
        "sys/fs/cgroup/job/cpu.max": "250000 100000",
        "sys/fs/cgroup/job/memory.max": 1 << 30,
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/job/step/memory.max": "max",
    }
    return write(sysroot(root), files)


def test_cgroup_v2_limits_come_from_the_whole_lineage(tmp_path):
    _, grant = read(confined(tmp_path))
    assert (cpulist.render(grant.cpus), cpulist.render(grant.cpuset)) == ("1-3", "0-3")
    assert (grant.memory_nodes, grant.cpu_quota) == ({0}, 2.5)
    assert grant.memory_limits == ((1 << 30, "/sys/fs/cgroup/job/memory.stat"),)


def test_cgroup_v1_in_a_container_that_sees_only_its_own_folder(tmp_path):
    names = ("cpu,cpuacct", "cpuset", "memory")
    files = {
        "proc/self/mountinfo": "\n".join(f"3 1 0:2 /docker/1 /cg/{n} ro - cgroup cgroup rw,{n}" for n in names),
        "proc/self/cgroup": "\n".join(f"1:{name}:/docker/1" for name in names),
        "cg/cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "cg/cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cg/cpuset/cpuset.cpus": "4-5",
        "cg/memory/memory.limit_in_bytes": 9223372036854771712,
    }
    _, grant = read(write(sysroot(tmp_path), files))
    assert (grant.cpus, grant.cpu_quota, grant.memory_limits) == ({4, 5}, 0.5, ())


def test_a_capture_replays_packed_and_unpacked_and_holds_nothing_private(tmp_path):
    original, capture = confined(tmp_path / "original"), tmp_path / "capture.tar.gz"
    write_capture(Root(str(original)), str(capture))
    shutil.unpack_archive(capture, tmp_path)
    assert read(capture) == read(tmp_path / "machine") == read(original)
    assert not any("private" in path.read_text() for path in (tmp_path / "machine").rglob("*") if path.is_file())
    with pytest.raises(UserError, match="exists"):
        write_capture(Root(str(original)), str(capture))


def test_a_capture_of_format_1_opens():
    found, grant = read(Path(__file__).parent / "capture-format-1.tar.gz")
    assert (found, grant.cpus, grant.cpu_quota) == (machine(), {1, 2, 3}, 2.5)


def test_a_temp_dir_on_nfs_or_too_long_is_replaced(tmp_path):
    long = tmp_path / ("x" * 80)
    long.mkdir()
    root = Root(str(write(tmp_path, {"proc/self/mountinfo": "1 0 0:1 / /var/tmp rw - nfs4 server:/ rw"})))
    assert temp_dirs(root, {"TMPDIR": "/var/tmp"}) == ("/var/tmp", "/tmp")
    assert temp_dirs(root, {"TMPDIR": str(long)}) == (str(long), "/tmp")
    assert temp_dirs(root, {}) == (None, None)


def test_a_library_that_does_not_load_is_not_offered(tmp_path):
    write(tmp_path, {"lib/libiomp5.so": "not a library"})
    runtime = read_runtime(Root(), sys.executable, {"CONDA_PREFIX": str(tmp_path)}, ["intel"])
    assert runtime.libraries.get("intel") != str(tmp_path / "lib/libiomp5.so")
    assert "intel" in runtime.libraries or runtime.broken == {"intel": str(tmp_path / "lib/libiomp5.so")}


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_other_systems_get_threads_and_a_note(monkeypatch, system):
    pytest.importorskip("psutil")  # before it would see the pretended platform
    monkeypatch.setattr(sys, "platform", system)
    plan = prepare(Settings(python=sys.executable), None, {}).plan
    assert set(plan.ranks[0].env) == {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"}
    assert [note.code for note in plan.notes] == ["not-linux"]
