"""One process behaves as under plain python."""

import os
import signal
import subprocess
import sys

import pytest

from cpulaunch.probe.root import Root
from cpulaunch.probe.runtime import read_runtime
from tests.machines import write
from tests.running import CPUS, REPOSITORY


def test_it_is_an_exec(launch):
    arguments = ["--ddp", "a b", "", "*", "-m", "--help", "--", os.fsdecode(b"\xff")]
    script = "report('seen', [os.getpid(), sys.argv[1:]]); print(input().upper()); sys.exit(7)"
    run = launch("-q", "job.py", *arguments, script=script, stdin=subprocess.PIPE)
    run.process.communicate(b"piped")
    assert run.value("seen") == [run.process.pid, arguments]
    assert (run.status, run.out, run.err) == (7, "PIPED\n", "")


def test_the_script_sees_the_same_python_as_under_plain_python(launch, tmp_path):
    write(tmp_path, {"theirs/sitecustomize.py": "MARK = 'theirs'"})
    script = """
        import sitecustomize, threading
        ignored = [line for line in open('/proc/self/status') if line.startswith(('SigIgn', 'SigBlk'))]
        print(sys.path, sitecustomize.MARK, threading.active_count(), ignored, os.listdir('/proc/self/fd')[:3])
    """
    env = {"PYTHONPATH": str(tmp_path / "theirs")}
    plain = launch("job.py", script=script, env=env, command=[sys.executable]).succeeds()
    assert launch("job.py", env=env).out == plain.out


@pytest.mark.parametrize("words", ["-m job", "wrapper.sh", "bare", "python job.py", "package"])
def test_every_kind_of_target(launch, tmp_path, words):
    source = "import os; print(os.environ['OMP_NUM_THREADS'])"
    files = {
        "wrapper.sh": "python job.py",
        "bare": f"#!/usr/bin/env python3\n{source}",
        "package/__main__.py": source,
    }
    write(tmp_path, files)
    assert launch("run", "--threads", 1, *words.split(), script=source).succeeds().out == "1\n"


def test_programs_still_die_of_a_closed_pipe(launch):
    assert launch("sh", "-c", "kill -PIPE $$; exit 0").status == 128 + signal.SIGPIPE


def test_a_fault_in_the_hook_never_ends_the_job(launch):
    run = launch("job.py", script="print('ran')", env={"CPULAUNCH_HOOK_NONSENSE": "{"}).succeeds()
    assert run.out == "ran\n"
    assert "the job goes on" in run.err


def test_a_broken_numactl_falls_back_to_system_calls(launch, tmp_path):
    write(tmp_path, {"bin/numactl": "#!/bin/sh\nexit 1"})
    (tmp_path / "bin/numactl").chmod(0o755)
    script = "report('seen', [mask(), open('/proc/self/numa_maps').read().split()[1]])"
    words = ["--cpus", CPUS[-1], "--memory", "interleave", "job.py"]
    run = launch(*words, script=script, env={"PATH": f"{tmp_path}/bin"})
    cpus, policy = run.value("seen")
    assert cpus == CPUS[-1:]
    assert policy.startswith("interleave") or "cannot set the memory policy" in run.err


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc", "mimalloc"])
def test_an_allocator_loads_beside_the_users_preload(launch, name):
    if name not in read_runtime(Root(), sys.executable, os.environ, [name]).libraries:
        pytest.skip(f"{name} is not installed")
    script = "print(open('/proc/self/maps').read())"
    run = launch("-q", "--allocator", name, "job.py", script=script, env={"LD_PRELOAD": "libanl.so.1"})
    assert (name in run.out, "libanl" in run.out, run.err) == (True, True, "")


def test_the_example_learns(launch):
    run = launch(REPOSITORY / "examples/train.py", "--epochs", 1).succeeds()
    assert float(run.out.split("loss ")[1].split(",")[0]) < 1.5


def test_the_loss_is_plain_pythons(launch):
    words = [REPOSITORY / "scripts/workloads/train.py", "mlp", "--steps", 20]
    ours, plain = launch(*words), launch(*words, command=[sys.executable])
    assert ours.succeeds().out.split()[-1] == plain.succeeds().out.split()[-1]


def test_the_hooks_threads_run_before_the_script_can_end(launch):
    script = """
        import _thread
        from _cpulaunch_hook.core.safety import repeat
        sys.setswitchinterval(1000)
        before = _thread._count()
        repeat(lambda: 1000)
        print(_thread._count() - before)
    """
    assert launch("job.py", script=script).succeeds().out == "1\n"


@pytest.mark.parametrize("mark", ["{", "[1]", '{"A": [null, 7]}', '{"A": [null, "\\u0000"]}'])
def test_a_damaged_mark_of_our_exports_costs_one_line(launch, mark):
    run = launch("--quiet", "job.py", script="print('ran')", env={"CPULAUNCH_EXPORTS": mark})
    assert (run.status, run.out, run.err.count("\n")) == (0, "ran\n", 1)
    assert "CPULAUNCH_EXPORTS is damaged" in run.err
