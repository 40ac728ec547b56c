"""Launches on a torch that our code does not suit."""

import json
import shutil
import sys

import pytest

from cpulaunch._hook.fast.families import FAMILIES
from tests.hook.fast.support import WIDTHS
from tests.running import REPOSITORY, needs_two_cpus

TRAINS = """
    import torch
    x = torch.randn(300, 1000, requires_grad=True)
    y = torch.nn.functional.gelu(torch.dropout(x.T.contiguous().T, 0.1, True))
    torch.nn.functional.cross_entropy(y, torch.arange(300)).backward()
    report("ran", sorted(getattr(sys.modules.get("_cpulaunch_hook.fast.operators"), "ran", ())))
"""
FLAGS = ("--fast-gelu", "--fast-dropout", "--fast-softmax", "--fast-transposes")


@pytest.fixture
def copy(tmp_path, launch):
    """Like `launch`, with a copy of cpulaunch that `copy.edit` can break, and a cache of its own."""
    shutil.copytree(REPOSITORY / "cpulaunch", tmp_path / "cpulaunch")

    def start(*words, **options):
        return launch(*words, env={"XDG_CACHE_HOME": str(tmp_path / "cache")}, **options)

    def edit(name, old, new):
        path = tmp_path / "cpulaunch/_hook" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    start.edit = edit
    return start


@pytest.mark.parametrize("width", WIDTHS)
def test_every_family_passes_at_each_width(launch, width):
    variables = {"ATEN_CPU_CAPABILITY": width.replace("baseline", "default")}
    report = json.loads(launch("doctor", "--fast", "--int16", "--json", env=variables).out)
    [check] = [check for check in report["checks"] if check["name"] == "fast"]
    assert check["summary"].partition(": ")[2].split(", ") == [name.replace("_", "-") for name in FAMILIES]


def test_a_wrong_kernel_a_crash_and_a_moved_name_each_cost_one_family(copy, tmp_path):
    copy.edit("fast/gelu.py", 'native.gelu(approximate == "tanh"', 'native.gelu(approximate != "tanh"')
    copy.edit("fast/dropout.py", "native.dropout(x, out, mask,", "native.dropout(x, out, None,")
    copy.edit("core/torch_internals.py", "_get_current_graph_task_keep_graph", "_moved")
    first = copy(*FLAGS, "job.py", script=TRAINS).succeeds()
    assert first.value("ran") == ["transposes"]
    assert first.err.splitlines()[1].startswith(
        "cpulaunch: --fast goes on without gelu, dropout, softmax, which failed"
    )
    assert len(first.err.splitlines()) == 2

    doctor = copy("doctor", "--json", *FLAGS)
    failures = [check["summary"] for check in json.loads(doctor.out)["checks"] if check["status"] == "fail"]
    assert doctor.status == 1 and len(failures) == 3
    for failure, cause in zip(failures, ["gelu: Mismatch: output 0 is off", "crashed: SIGSEGV", "'_moved'"]):
        assert cause in failure

    [kept] = (tmp_path / "cache").glob("cpulaunch/fast/check-*")
    kept.write_text(json.dumps({**json.loads(kept.read_text()), "transposes": "as kept"}))
    assert copy(*FLAGS, "job.py").succeeds().value("ran") == []


def test_where_torchs_layout_has_changed_the_kernels_run_without_gates(copy):
    copy.edit("core/torch_dispatcher.py", '("dtype", "numel", "dim"', '("numel", "strides", "dim"')
    run = copy(*FLAGS, "job.py", script=TRAINS).succeeds()
    assert run.value("ran") == ["dropout", "gelu", "softmax", "transposes"] and "goes on without gates," in run.err


def test_without_the_library_a_job_runs_and_doctor_says_how_to_add_it(copy, tmp_path):
    for path in tmp_path.glob("cpulaunch/native/*.so"):
        path.unlink()
    run = copy("--fast", "job.py", script=TRAINS).succeeds()
    assert run.value("ran") == [] and "goes on with torch's own operators" in run.err
    assert f"{sys.executable} -m cpulaunch.build_kernels" in copy("doctor", "--fast").out


@needs_two_cpus
def test_a_child_can_compute_after_our_kernel_has_started_the_threads(launch):
    script = """
        import torch
        def work():
            torch.randn(300, 300).t().contiguous()
        work()
        threads = len(os.listdir("/proc/self/task"))
        if not os.fork():
            signal.alarm(60)
            work()
            os._exit(0)
        report("seen", [threads > 1, os.wait()[1], list(sys.modules["_cpulaunch_hook.fast.operators"].ran)])
    """
    run = launch("--fast-transposes", "--threads", 2, "--omp", "gnu", "job.py", script=script)
    assert run.value("seen") == [True, 0, ["transposes"]]
