"""The hook arrives, or one line says that it has not."""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

from cpulaunch.launch import hooks
from tests.machines import write

HAS_HOOK = "print('_cpulaunch_hook' in sys.modules, os.environ.get('PYTHONPATH', '').split(':')[-1])"


@pytest.fixture
def other(tmp_path):
    """The Python of an environment without cpulaunch."""
    venv.create(tmp_path / "other", symlinks=True)
    return tmp_path / "other/bin/python"


@pytest.mark.parametrize("line", ["export PYTHONPATH=src; python job.py", "PYTHONPATH=src exec python3 job.py"])
def test_a_job_script_may_replace_pythonpath(launch, tmp_path, other, line):
    write(tmp_path, {"job.sh": line})
    script = HAS_HOOK + "; print(sys.executable.rstrip('3'), os.environ['PATH'])"
    path = f"{other.parent}:/usr/bin:/bin"
    assert launch("job.sh", script=script, env={"PATH": path}).out == f"True src\n{other} {path}\n"


def test_other_job_scripts_keep_their_path(launch, tmp_path, other):
    write(tmp_path, {"job.sh": "command -v python"})
    assert launch("job.sh", env={"PATH": f"{other.parent}:/usr/bin:/bin"}).out == f"{other}\n"


def test_the_shim_misleads_no_script_that_looks_for_python(launch, tmp_path, other):
    variables = {"PATH": f"{other.parent}:/usr/bin:/bin"}
    write(tmp_path, {"job.sh": 'PYTHONPATH=src; dirname "$(which python)"'})
    assert launch("job.sh", env=variables).out == f"{other.parent}\n"
    (tmp_path / "only3").mkdir()
    (tmp_path / "only3/python3").symlink_to(other.resolve())
    write(tmp_path, {"job.sh": '#!/bin/sh\nPYTHONPATH=src "$(command -v python || command -v python3)" job.py'})
    assert launch("job.sh", script=HAS_HOOK, env={"PATH": str(tmp_path / "only3")}).out == "True src\n"


def test_where_we_are_installed_any_wrapper_may_replace_pythonpath(launch, tmp_path, other):
    [site] = (tmp_path / "other").glob("lib/python*/site-packages")
    shutil.copy(Path(hooks.BOOT_DIR, "cpulaunch.pth"), site)
    write(tmp_path, {"src/sitecustomize.py": "print('theirs')"})
    wrapper = f"import os; os.environ['PYTHONPATH'] = 'src'; os.execv('{other}', ['{other}', 'job.py'])"
    assert launch(sys.executable, "-c", wrapper, script=HAS_HOOK).out == "theirs\nTrue src\n"
    assert launch("job.py", command=[other]).out == "False \n"


@pytest.mark.parametrize(
    ("flags", "named"),
    [("-I", "-I"), ("-uE", "-E"), ("-X dev -S", "-S"), ("-W ignore::ImportWarning -u", None), ("-WI", None)],
)
def test_an_isolated_python_is_named(launch, flags, named):
    run = launch("--workers", 1, sys.executable, *flags.split(), "job.py", "-I", script=HAS_HOOK)
    assert run.out.startswith(str(not named))
    assert (f"python {named} does not load the hook, so it runs without loader overrides" in run.err) == bool(named)
    assert run.err.count("hook") == bool(named)


def test_an_isolated_python_in_a_job_script_is_named(launch, tmp_path):
    write(tmp_path, {"job.sh": f"# not python -S\nnice {sys.executable} \\\n  -I job.py"})
    assert launch("job.sh", script="").succeeds().err.count("python -I does not load the hook") == 1


def test_a_notice_never_lands_in_a_file_of_the_scripts(launch, tmp_path):
    script = "os.environ['OMP_NUM_THREADS'] = '77'; data = open('data', 'w'); import numpy; print(data.fileno())"
    assert launch("job.py", script=script, prefix=["sh", "-c", 'exec "$@" 2>&-', "sh"]).out == "2\n"
    assert (tmp_path / "data").read_text() == ""


def test_a_python_that_warns_of_everything_hears_nothing_of_the_hook(launch):
    strict = [sys.executable, "-bb", "-X", "dev", "-X", "warn_default_encoding", "-c", "pass"]
    assert launch("-q", "--fast", "--workers", 1, *strict).succeeds().err == ""


def test_done_survives_a_file_that_cannot_be_written(launch):
    script = "import cpulaunch; cpulaunch.done(); print('went on')"
    run = launch("-q", "job.py", script=script, env={"CPULAUNCH_DONE_FILE": "gone/done"})
    assert (run.out, run.err.count("\n"), "cannot write gone/done" in run.err) == ("went on\n", 1, True)


def test_a_loss_behind_a_wrapper_is_named_once(launch, tmp_path):
    python = f"{sys.executable} -c 'import torch, time; time.sleep(1)'"
    write(tmp_path, {"job.sh": f"{python}; echo isolated >&2; env -i {python}"})
    run = launch("job.sh").succeeds()
    before, _, after = run.err.partition("isolated")
    assert (before.count("hook"), after.count("the hook has not reached process")) == (0, 1)
    run.leaves_nothing()


def test_plan_shell_says_what_it_leaves_out(launch):
    run = launch("plan", "--shell", "--fast", "job.py", script="")
    assert "without accelerations, kept memory" in run.err
    assert "mmap_max" not in run.out


def test_doctor_says_whether_the_hook_arrives(launch, tmp_path):
    write(tmp_path, {"python": f'#!/bin/sh\nexec {sys.executable} -I "$@"'})
    os.chmod(tmp_path / "python", 0o755)
    assert "the hook does not reach" in " ".join(launch("doctor", "--python", "./python").out.split())


@pytest.mark.parametrize("damaged", ["{", "null", "{}", '{"workers": 1}'])
def test_a_damaged_variable_costs_one_line(launch, damaged):
    script = "import subprocess; subprocess.run([sys.executable, '-c', 'print(1)'])"
    run = launch("-q", "job.py", script=script, env={"CPULAUNCH_HOOK_WALLTIME": damaged}).succeeds()
    assert (run.out, len(run.err.splitlines())) == ("1\n", 1)
    assert "cannot use CPULAUNCH_HOOK_WALLTIME" in run.err
