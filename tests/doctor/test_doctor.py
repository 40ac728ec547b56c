import json
import venv

import pytest

from cpulaunch.doctor import checks, exit_status, placement
from cpulaunch.doctor.checks import FAIL, INFO, OK, WARN, Check
from cpulaunch.launch.job import Job
from cpulaunch.model import Note, Runtime, Share
from cpulaunch.planner.build import make_plan
from cpulaunch.probe.root import Root
from cpulaunch.settings import Settings
from tests.machines import CPU, machine, situation, write

SEEN = {"torch": "2.13.0", "capability": "AVX2", "built_with": {"OpenMP": True, "MKL": True, "oneDNN": True}}


def job(**facts):
    known = situation(**facts)
    return Job(Settings(), None, known.environ, known, make_plan(known, Settings()))


def test_a_real_examination_reads_placement_back_and_names_what_is_wrong(launch):
    few_files = ("sh", "-c", 'ulimit -n 512; exec "$@"', "sh")
    run = launch("doctor", "--json", "--strict", prefix=few_files, env={"OMP_NUM_THREAD": "4"})
    report = json.loads(run.out)
    results = {check["name"]: check for check in report["checks"]}
    assert (run.status, report["schema"], report["status"]) == (1, 1, "warn")
    assert results["torch"]["status"] in (OK, INFO)  # on AMD it advises a flag
    assert results["placement"]["summary"].endswith(("as planned", "other programs use those CPUs"))
    assert "OpenMP (lib" in results["openmp"]["summary"]
    assert results["variables"]["fix"] == "did you mean OMP_NUM_THREADS?"
    assert (results["open files"]["status"], results["open files"]["summary"][:9]) == (WARN, "limit 512")
    assert {"cpu", "allocators", "numactl", "huge pages", "governor", "quota", "/dev/shm"} < results.keys()
    assert {"temp dir", "other load"} < results.keys()


def test_a_python_without_torch_fails(launch, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    run = launch("doctor", "--python", tmp_path / "bare/bin/python")
    assert run.status == 1
    assert f"fail torch not installed for {tmp_path}/bare/bin/python -> activate" in " ".join(run.out.split())
    assert "\n1 failure, " in run.out


@pytest.mark.parametrize(("status", "statuses"), [(OK, (0, 0)), (INFO, (0, 0)), (WARN, (0, 1)), (FAIL, (1, 1))])
def test_exit_status(status, statuses):
    results = [Check("a", OK, ""), Check("b", status, "")]
    assert (exit_status(results, strict=False), exit_status(results, strict=True)) == statuses


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"threads": 1}, "torch has 1 thread, not 2"),
        ({"masks": [[0, 1, 2, 3], [0, 1, 2, 3]]}, "no thread is pinned to 1"),
        ({"masks": [[0, 1, 2, 3], [1], [7]]}, "threads may run on 7, outside 0-3"),
        ({"worker_mask": [0]}, "a loader worker may run on 0, not 2-3"),
        ({"worker_error": "Bus error"}, "could not run: Bus error"),
    ],
)
def test_placement_that_differs_from_the_plan_fails(change, fault):
    seen = {"threads": 2, "masks": [[0, 1, 2, 3], [1]], "worker_mask": [2, 3], "unpinned": False, **change}
    check = placement.placement(0, Share((0, 1, 2, 3), (0, 1), (2, 3), 2, True), seen)
    assert check.status == (FAIL if fault else OK)
    assert (fault or "as planned") in check.summary


@pytest.mark.parametrize(
    ("environ", "said"),
    [
        ({"OMP_NUM_TEAMS": "2", "NUMEXPR_NUM_THREADS": "2"}, "none that conflict"),
        ({"KMP_AFFINITY": "compact"}, "KMP_AFFINITY has no effect"),
        ({"OMP_NUM_THREADS": "8", "MKL_NUM_THREADS": "6"}, "MKL_NUM_THREADS=6 wins over OMP_NUM_THREADS=8"),
        ({"OMP_NUM_THREADS": "1"}, "leave 7 of 8 cores idle"),
        ({"omp_num_threads": "8"}, "omp_num_threads has no effect"),
        ({"ONEDNN_MAX_CPU_ISA": "SSE41"}, "limits the instructions"),
    ],
)
def test_variables(environ, said):
    (check,) = checks.variables(job(environ=environ))
    assert said in check.summary
    assert check.status == (OK if "none" in said else WARN)


def test_threads_that_were_unpinned_for_other_programs_are_no_failure():
    seen = {"threads": 2, "masks": [[0, 1], [0, 1]], "worker_mask": [0, 1], "unpinned": True}
    assert placement.placement(0, Share((0, 1), (0, 1), (0, 1), 2, True), seen).status == INFO


def test_torch_builds():
    with_avx = situation(machine()._replace(isa=frozenset({"avx2", "avx512"})))
    assert checks.torch_build(SEEN, with_avx).status == OK
    assert "--fast-mkl" in checks.torch_build(SEEN, with_avx, [Note("slow-mkl", "")]).fix
    assert "the CPU has avx512" in checks.torch_build({**SEEN, "capability": "DEFAULT"}, with_avx).summary
    bare = {**SEEN, "built_with": dict.fromkeys(SEEN["built_with"], False)}
    assert "without OpenMP and oneDNN" in checks.torch_build(bare, with_avx).summary


def test_openmp_runtimes(tmp_path):
    gnu, intel = "/torch/lib/libgomp.so.1", "/conda/lib/libiomp5.so"
    assert checks.openmp({"libraries": [gnu, "/lib/libcompress.so"]}, job()).status == OK
    assert "several runtimes" in checks.openmp({"libraries": [gnu, intel]}, job()).summary
    assert checks.openmp({"libraries": [intel]}, job()).fix == "--omp intel"
    assert checks.openmp({"libraries": [gnu, intel]}, job(environ={"LD_PRELOAD": intel})).status == OK
    write(tmp_path, {"scikit_learn.libs/libgomp-a34b3233.so.1.0.0": ""})
    beside = job(runtime=Runtime(site_dirs=(str(tmp_path),)))
    assert "scikit_learn would load another" in checks.openmp({"libraries": [gnu]}, beside).summary


def test_missing_allocators_and_numactl_have_install_lines_without_root():
    runtime = Runtime(libraries={"tcmalloc": "/a"}, broken={"jemalloc": "/b"}, glibc=(2, 28))
    results = [*checks.allocators(runtime, "glibc"), checks.numactl(situation(runtime=runtime))]
    assert [(check.name, check.status) for check in results] == [
        *(("allocators", OK), ("jemalloc", WARN), ("mimalloc", INFO), ("numactl", INFO))
    ]
    assert all("(no root)" in check.fix and "apt install" in check.fix for check in results[1:])


@pytest.mark.parametrize(
    ("governor", "driver", "preference", "status"),
    [
        ("performance", "acpi-cpufreq", "", OK),
        ("powersave", "acpi-cpufreq", "", WARN),
        ("powersave", "intel_pstate", "balance_performance", OK),
        ("powersave", "amd-pstate-epp", "power", WARN),
        ("", "", "", INFO),
    ],
)
def test_governor(tmp_path, governor, driver, preference, status):
    files = {
        "scaling_governor": governor,
        "scaling_driver": driver,
        "energy_performance_preference": preference,
    }
    write(tmp_path, {f"{CPU}/cpu3/cpufreq/{name}": value for name, value in files.items()})
    assert checks.governor(situation(), Root(str(tmp_path))).status == status


def test_limits_and_folders(tmp_path, monkeypatch):
    assert checks.quota(situation(cpu_quota=2.5), 8).fix.startswith("--threads 2,")
    assert checks.quota(situation(cpu_quota=2.5), 2).status == INFO
    assert checks.huge_pages(situation(runtime=Runtime(huge_pages="never"))).status == WARN
    assert checks.temp_dir(situation(runtime=Runtime(network_tmp="/nfs/tmp"))).status == WARN
    assert "cannot be written" in checks.temp_dir(situation(environ={"TMPDIR": "/no/such"})).summary
    assert checks.shared_memory(str(tmp_path / "none")).status == FAIL
    usage = checks.shutil.disk_usage(tmp_path)._replace(free=64 << 20)
    monkeypatch.setattr(checks.shutil, "disk_usage", lambda _: usage)
    assert checks.shared_memory(str(tmp_path)).summary.startswith("only 64 MiB free")


def test_load_on_a_granted_core_or_its_sibling_is_named_with_the_free_cpus():
    granted = situation(cpus="0-3")
    assert checks.other_load(granted, {5: 1.0}).status == OK
    check = checks.other_load(granted, {0: 1.0, 9: 1.0})
    assert (check.status, check.fix) == (WARN, "--cpus 2-3")
