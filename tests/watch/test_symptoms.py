"""Each reproducing workload, run for real, gets its diagnosis and no other."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from cpulaunch.cli.invocation import parse
from cpulaunch.probe.cgroups import Cgroups
from cpulaunch.probe.hardware import read_hardware
from cpulaunch.probe.root import Root
from tests.running import CPUS, REPOSITORY, wait_until

SYMPTOMS = REPOSITORY / "scripts/workloads/symptoms.py"
_CORES = read_hardware(Root(), recorded=False)[0].cores_within(frozenset(CPUS))
# Two CPUs on two cores, so that every machine shows the same symptoms.
TWO_CORES = ("taskset", "-c", ",".join(str(core.cpus[0]) for core in _CORES[:2]))
# One thread has no barriers, at which other programs' load would stretch the model's step past the loader's.
ONE_THREAD = ("--threads", 1)

pytestmark = pytest.mark.skipif(len(_CORES) < 2, reason="needs two cores")


@pytest.fixture
def watched(launch, tmp_path):
    def run(symptom, *flags, seconds=1.6, steps=24, prefix=(), env=None):
        words = ("--watch", "--watch-interval", "0.1", "--report", "report.json", *flags, SYMPTOMS, symptom)
        job = launch(*words, "--seconds", seconds, "--steps", steps, prefix=(*prefix, *TWO_CORES), env=env)
        job.succeeds()
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["judged"], job.err
        for finding in report["findings"]:
            if finding["flags"]:
                assert f"try: {finding['flags']}\n" in job.err
                assert parse([*finding["flags"].split(), "train.py"], {})[0].given
        return report

    return run


def only(report, code):
    assert [finding["code"] for finding in report["findings"]] == [code], report["findings"] or report["steady"]
    finding = report["findings"][0]
    return " ".join(finding["evidence"]), finding["flags"]


def test_a_healthy_job_gets_no_diagnosis(watched):
    report = watched("healthy")
    assert report["findings"] == []
    (rank,) = report["ranks"]
    assert (rank["torch_threads"], rank["plan"]["threads"], len(rank["workers"])) == (2, 2, 2)
    assert report["steps"] >= 24


def test_starved_loader(watched):
    evidence, flags = only(watched("starved", *ONE_THREAD), "starved-loader")
    assert "to train on; the loader has 2 workers" in evidence
    assert flags == ""  # two CPUs have no room for more, and it has one compute thread already


def test_slow_storage(watched):
    evidence, flags = only(watched("slow-storage", *ONE_THREAD), "slow-storage")
    assert "of waiting on I/O" in evidence
    assert 4 < int(flags.removeprefix("--workers ")) <= 32


def test_data_that_leaves_the_page_cache(watched):
    evidence, flags = only(watched("page-cache", *ONE_THREAD, steps=100), "page-cache")
    assert 60 <= int(evidence.split()[2]) <= 90
    assert flags.startswith("--workers ")


def test_rare_stalls(watched):
    evidence, flags = only(watched("stalls", *ONE_THREAD, steps=130), "storage-stalls")
    assert "blocked on I/O for over a second" in evidence
    assert int(flags.removeprefix("--prefetch ")) > 2


def test_workers_that_restart(watched):
    report = watched("restarts", *ONE_THREAD, steps=40)
    assert only(report, "worker-restarts")[1] == "--persistent-workers"


def test_idle_workers(watched):
    evidence, flags = only(watched("idle-workers"), "idle-workers")
    assert evidence.startswith("8 workers")
    assert flags == "--workers 2"


def test_too_many_workers(watched):
    evidence, flags = only(watched("many-workers", *ONE_THREAD, steps=60), "oversubscribed")
    assert "6 workers share 2 CPUs" in evidence
    assert flags == "--workers 2 --threads 1"


def test_too_many_threads(watched):
    evidence, flags = only(watched("many-threads"), "oversubscribed")
    assert "8 compute threads and 0 workers share 2 CPUs" in evidence
    assert flags == "--threads 2 --force-threads"


def test_straggler(watched):
    report = watched("straggler", "--ddp", 2)
    assert "rank 1 needs" in only(report, "straggler")[0]
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]


def test_page_faults(watched):
    # Where every mapping gets huge pages there would be few faults; the prefix switches them off.
    no_huge_pages = (
        "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); os.execvp(sys.argv[1], sys.argv[1:])"
    )
    report = watched("page-faults", "--allocator", "system", prefix=(sys.executable, "-c", no_huge_pages))
    assert only(report, "page-faults")[1] == "--allocator auto"


def test_the_script_lowers_the_thread_count(watched):
    evidence, flags = only(watched("script-threads"), "script-threads")
    line = SYMPTOMS.read_text().splitlines().index("    torch.set_num_threads(1)") + 1
    assert f"symptoms.py:{line} calls torch.set_num_threads(1)" in evidence
    assert flags == "--force-threads"


def test_a_variable_lowers_the_thread_count(watched):
    assert only(watched("compute", env={"OMP_NUM_THREADS": "1"}), "few-threads")[1] == "--threads 2"


def test_serial_phase(watched):
    assert only(watched("serial"), "serial-phase")[1] == "--ddp 2"


def test_a_tiny_model_and_the_families_of_fast_that_ran(watched):
    report = watched("tiny", "--fast")
    evidence, flags = only(report, "tiny-model")
    assert ("2,048 elements" in evidence, flags) == (True, "--threads 1")
    ran = report["ranks"][0]["fast_families"]
    assert "optimizers" in ran and "convolution" not in ran and "optimizers" in report["notes"][-1]


def test_16_bit_weights_without_the_instructions(watched):
    evidence, flags = only(watched("bfloat16", steps=5, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}), "slow-precision")
    assert ("bfloat16" in evidence, flags) == (True, "--fast")


@pytest.fixture
def small_quota():
    """A command prefix that enters a new cgroup, with a quota that even a busy machine lets a job use up."""
    parents = Cgroups(Root()).folders("cpu")
    folder = Path(parents[0] if parents else "/nowhere", f"cpulaunch-test-{os.getpid()}")
    try:
        folder.mkdir()
        if (folder / "cpu.max").exists():
            (folder / "cpu.max").write_text("30000 100000")
            (folder / "cpu.weight").write_text("1000")
        else:
            (folder / "cpu.cfs_quota_us").write_text("30000")
            (folder / "cpu.shares").write_text("10240")
    except OSError as error:
        with contextlib.suppress(OSError):
            folder.rmdir()
        pytest.skip(f"cannot make a cgroup with a CPU quota: {error.strerror}")
    yield ("sh", "-c", 'echo $$ > "$0"; exec "$@"', folder / "cgroup.procs")
    wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
    folder.rmdir()


def test_throttling(small_quota, watched):
    report = watched("compute", "--threads", 2, seconds=3, prefix=small_quota)
    evidence, flags = only(report, "throttled")
    assert "the quota is 0.3 CPUs, for 2 compute threads" in evidence
    assert flags == "--threads 1"
    assert report["steady"]["throttled"] >= 0.2


@pytest.mark.parametrize(
    ("symptom", "confined"), [("inherited-mask", "all 2 workers"), ("second-pool", "4 working threads")]
)
def test_an_inherited_mask_under_plain_python_is_seen_from_outside(launch, tmp_path, symptom, confined):
    binding = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "OMP_NUM_THREADS": "2"}
    job = launch(SYMPTOMS, symptom, "--seconds", 150, command=[sys.executable], prefix=TWO_CORES, env=binding)
    wait_until(lambda: "READY" in (tmp_path / ".out0").read_text(), "training to begin")
    words = ("--for", 1.5, "--watch-interval", "0.25", "--report", "report.json")
    watcher = launch("watch", job.process.pid, *words).succeeds()
    assert job.process.poll() is None
    assert confined in only(json.loads((tmp_path / "report.json").read_text()), "inherited-mask")[0]
    assert "try: cpulaunch --affinity none ..." in watcher.out
